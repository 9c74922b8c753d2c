import pytest

from agentdb import Agent

LONG = "You handle " + "refunds and " * 20 + "returns."


@pytest.mark.parametrize(
    ("instructions", "told"),
    [
        ("You handle refunds.\n  Be kind", "You handle refunds. Be kind"),
        (f"You handle refunds. Be kind. {LONG}", "You handle refunds. Be kind."),
        (f"Refunds\n\n{LONG}", "Refunds"),
        (f"You handle refunds. Ask Dr. Ann B. Lee if {LONG}", "You handle refunds."),
        (f"{LONG} Be kind.", LONG),
        ("refunds " * 200, ""),
        ("", ""),
    ],
    ids=["short", "long", "heading", "initials", "long first sentence", "endless", "none"],
)
def test_by_whole_sentences_of_its_instructions(instructions, told):
    (specialist,) = Agent("lead", tools=[Agent("refunds", instructions)]).tools
    assert specialist.spec.description.partition(" It is told: ")[2] == told
