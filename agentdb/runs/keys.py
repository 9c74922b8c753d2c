"""A key's run has an id that follows from the key. So its lock and id see to it that there is one.

The id is salted, so that no key can be guessed from it once its user is erased. A salt goes along
with its runs, but only the file that made it starts new ones with it: two files never share an id.
"""

from agentdb.base.records import new_id
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import KeySalt, KeySaltEntry
from agentdb.runs.waiting import call_id

_SALTS = "SELECT seq FROM entries WHERE kind = 'key_salt' AND step IS NULL AND facts ->> 'user' {}"


def id_for_key(journal: Journal, key: str) -> tuple[str, int]:
    """That of the run which has the key or else is to have it, and the entry of its salt."""
    salts = _salts_of(journal)
    if all(salt.origin for salt in salts):
        with journal.store.transaction():
            salts = _salts_of(journal)
            if all(salt.origin for salt in salts):
                salts.append(journal.append(KeySaltEntry(body=KeySalt(new_id()))))
    ids = {call_id(salt.payload.salt, key): salt for salt in salts}
    begun = [str(opening.id) for opening in journal.with_ids(ids)]
    id = begun[0] if begun else next(id for id, salt in ids.items() if not salt.origin)
    return id, ids[id].seq


def _salts_of(journal: Journal) -> list[KeySaltEntry]:
    if user := journal.user_id:
        seqs = journal.store.column(_SALTS.format("= ?"), (user,))
    else:
        seqs = journal.store.column(_SALTS.format("IS NULL"))
    return [salt for salt in journal.fetch(seqs, KeySaltEntry) if salt.body]
