"""The JSON that models' APIs speak, for our own calls, recorded calls and imported histories.

Each format has a module. `requests`, `streams`, `replies` and `messages` hold what they share.
"""
