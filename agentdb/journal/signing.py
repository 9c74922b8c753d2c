"""Sign a file's head with an SSH key, and check that signature, through `ssh-keygen -Y`."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from agentdb.base.files import read_text
from agentdb.errors import UsageError
from agentdb.journal.journal import Journal
from agentdb.journal.kinds.bookkeeping import Signature, SignatureEntry
from agentdb.journal.verify import Verification

_NAMESPACE = "agentdb"
# A signature does not cover its own entry, nor later signatures. So those may say nothing else.
_FIRST_UNSIGNED = (
    "SELECT min(seq) FROM entries WHERE seq >= ? AND NOT (kind = 'signature' AND facts = '{}' "
    "AND coalesce(id, run_id, step, ends, status, name) IS NULL)"
)


def sign(journal: Journal, key: Path) -> None:
    """The signature is the next entry, so it travels with the file."""
    done = _ssh_keygen(
        "sign", "-n", _NAMESPACE, "-f", key.expanduser(), message=journal.head() or ""
    )
    if done.returncode:
        raise UsageError(f"ssh-keygen cannot sign with {key}: {done.stderr.strip()}")
    journal.append(SignatureEntry(body=Signature(done.stdout)))


def check_signer(journal: Journal, signers: Path, result: Verification) -> Verification:
    """`signers` is a public key, or a list in the format of ssh-keygen's allowed signers."""
    allowed = _allowed_signers(signers)
    if not result.valid:
        return result
    reason = f"it has no signature by a key in {signers}"
    for entry in reversed(journal.of_kind(SignatureEntry)):
        head = str(journal.hash_at(entry.seq - 1))
        if signer := entry.body and _who_signed(head, entry.body.signature, allowed):
            unsigned = journal.store.value(_FIRST_UNSIGNED, (entry.seq,))
            if unsigned is None:
                return replace(result, signer=signer)
            reason = f"entry {unsigned} was added after {signer} signed it"
            return replace(result, valid=False, broken_at=unsigned, reason=reason)
    return replace(result, valid=False, reason=reason)


def _allowed_signers(path: Path) -> str:
    text = read_text(path.expanduser(), UsageError).strip()
    if not text or "PRIVATE KEY" in text:
        raise UsageError(f"{path} must hold a public key (KEY.pub) or a list of allowed signers.")
    is_key = ("ssh-", "ecdsa-", "sk-ssh-", "sk-ecdsa-")
    return "".join(f"{'key ' * line.startswith(is_key)}{line}\n" for line in text.split("\n"))


def _who_signed(head: str, signature: str, allowed: str) -> str | None:
    with TemporaryDirectory() as folder:
        Path(folder, "signature").write_text(signature)
        Path(folder, "allowed").write_text(allowed)
        files: list[str | Path] = ["-s", Path(folder, "signature"), "-f", Path(folder, "allowed")]
        for name in _ssh_keygen("find-principals", *files).stdout.split():
            done = _ssh_keygen("verify", *files, "-n", _NAMESPACE, "-I", name, message=head)
            if done.returncode == 0:
                return f"{name} {done.stdout.split()[-1]}"  # the key's fingerprint
    return None


def _ssh_keygen(*arguments: str | Path, message: str = "") -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            ["ssh-keygen", "-Y", *arguments], input=message, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise UsageError("Signatures need ssh-keygen. Install OpenSSH 8.2 or later.") from None
