"""A reranker of the Qwen3-Reranker kind: a decoder that is asked for "yes" or "no"."""

from collections.abc import Sequence
from pathlib import Path

from agentdb.errors import ModelUnavailableError
from agentdb.models.model_cache import Card
from agentdb.models.onnx_model import on_every_core, shared_session
from agentdb.models.tokenizer import Tokenizer

# The prompt that these models were trained on.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>:"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_MAX_WINDOW = 1024  # a decoder's output is a vocabulary's worth of logits for every token


class InstructionReranker:
    """Users' text is tokenised apart from the prompt, so it can hold no special token."""

    def __init__(self, folder: Path, card: Card, instruction: str) -> None:
        self._tokenizer = tokenizer = Tokenizer(folder / "tokenizer.json")
        self._window = min(card.window, _MAX_WINDOW)
        self._yes, self._no = self._single_token("yes"), self._single_token("no")
        self._opening = [
            *tokenizer.template_ids(_OPENING),
            *tokenizer.ids(f" {instruction.strip()}\n<Query>:"),
        ]
        self._closing = tokenizer.template_ids(_CLOSING)
        query, text = "Is this a probe?", "Yes, it is."
        whole = f"{_OPENING} {instruction.strip()}\n<Query>: {query}\n<Document>: {text}{_CLOSING}"
        if self.prompt_ids(query, text) != tokenizer.template_ids(whole):
            raise ModelUnavailableError(
                "the reranker's tokenizer merges tokens across the seams of its prompt, or the "
                "instruction holds a special token or fills the window"
            )
        self._session = shared_session(folder / card.graph)

    def prompt_ids(self, query: str, text: str) -> list[int]:
        head, room = self._head(query)
        return [*head, *self._tokenizer.ids(f" {text}")[:room], *self._closing]

    def can_read(self, text: str) -> bool:
        return self._tokenizer.can_read(text)

    def fits(self, query: str, text: str) -> bool:
        return len(self._tokenizer.ids(f" {text}")) <= self._head(query)[1]

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        def score_one(text: str) -> float:
            logits = self._session.run(self.prompt_ids(query, text))
            last = logits[-1] if logits.ndim == 2 else logits
            return float(last[self._yes]) - float(last[self._no])

        return on_every_core(score_one, texts)

    def _head(self, query: str) -> tuple[list[int], int]:
        """Everything before the document, and how many tokens that leaves for it."""
        asked = self._tokenizer.ids(f" {query}\n")[: self._window // 4]
        head = [*self._opening, *asked, *self._tokenizer.ids("<Document>:")]
        return head, max(self._window - len(head) - len(self._closing), 0)

    def _single_token(self, word: str) -> int:
        ids = self._tokenizer.ids(word)
        if len(ids) != 1:
            raise ModelUnavailableError(
                f'the reranker\'s tokenizer splits "{word}" into {len(ids)} tokens; it must be one'
            )
        return ids[0]
