"""The host's embedder and reranker, loaded on first use. Without one, work goes on and says so."""

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from agentdb.base.compat import lazy
from agentdb.errors import ConfigError, ModelUnavailableError
from agentdb.host import Host
from agentdb.host.settings import DEFAULT_RERANKER, ProviderEntry, RerankerSettings

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder
    from agentdb.search.local_models import ModelCache


DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# 95% of the relevant abstracts of SciFact's training split score above this.
_DEFAULT_RERANKER_FLOOR = -6.0
_DEFAULT_WEIGHTS = "821d1aa69520101d"  # the same model, when a folder holds it


class Reranker(Protocol):
    def score(self, query: str, texts: Sequence[str]) -> list[float]: ...

    def can_read(self, text: str) -> bool: ...

    def fits(self, query: str, text: str) -> bool:
        """Whether `score` would read all of `text`."""


class Scorer:
    """Scores texts with the reranker, as unbounded logits. Its methods differ only in the query."""

    def __init__(self, reranker: Reranker, floor: float) -> None:
        self._reranker = reranker
        self.floor = floor

    def can_read(self, text: str) -> bool:
        """Whether the model knows its script. If not, its scores mean nothing."""
        return self._reranker.can_read(text)

    def relevance(self, query: str, texts: Sequence[str]) -> list[float]:
        """How well each text answers a tool call's query."""
        return self._reranker.score(query, texts)

    def entailment(self, task: str, texts: Sequence[str]) -> list[float]:
        """How much each text bears on the run's original task."""
        return self._reranker.score(task, texts)

    def similarity(self, reference: str, texts: Sequence[str]) -> list[float]:
        """How close each text is to any reference, such as an agent's own task."""
        return self._reranker.score(reference, texts)

    def should_proceed(self, score: float, floor: float | None = None) -> bool:
        return score >= (self.floor if floor is None else floor)


def smoke_test(reranker: Reranker, settings: RerankerSettings) -> None:
    """A wrongly exported or prompted model still gives numbers, so see that they mean something."""
    fixture = settings.smoke_test
    if isinstance(fixture, str):
        return
    texts = [fixture.matching, fixture.other]
    if not all(reranker.fits(fixture.query, text) for text in texts):
        raise ModelUnavailableError("a text of reranker.smokeTest is over the document budget")
    matching, other = reranker.score(fixture.query, texts)
    if not matching - other > settings.min_gap:  # written so that NaN fails
        raise ModelUnavailableError(
            f"{settings.model} failed its smoke test: a matching text scored {matching:.2f} and "
            f"another {other:.2f}, a gap of no more than reranker.minGap ({settings.min_gap:g})"
        )


class Models:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._locks: dict[int, threading.RLock] = {}

    @property
    def embedder(self) -> "Embedder | None":
        with self._loading:
            return self._embedder

    @property
    def may_embed(self) -> bool:
        """Told without loading anything."""
        return self._host.config.embedder.provider != "none"

    @property
    def are_the_defaults(self) -> bool:
        embedder, reranker = self._host.config.embedder, self._host.config.reranker
        is_default = embedder.provider == "onnx" and embedder.model in (None, DEFAULT_EMBEDDER)
        return is_default and reranker.model == DEFAULT_RERANKER

    @property
    def scorer(self) -> Scorer | None:
        with self._loading:
            return self._scorer

    def scorer_for(self, text: str) -> Scorer | None:
        """The scorer, or None if there is none or it cannot read the script of `text`."""
        if (scorer := self.scorer) and not scorer.can_read(text):
            self._host.notice_once(
                "The reranker cannot read this script, so it is not used for it."
            )
            return None
        return scorer

    def is_readable(self, embedder: "Embedder", text: str) -> bool:
        if not (readable := embedder.can_read(text)):
            self._host.notice_once(
                f"{embedder.name} cannot read the script of some text, so only keywords find it. "
                f'For other languages, set embedder.model to "{MULTILINGUAL_EMBEDDER}", and run '
                "`agentdb reindex`."
            )
        return readable

    def close(self) -> None:
        self.__dict__.pop("_scorer", None)
        if embedder := self.__dict__.pop("_embedder", None):
            embedder.close()

    def lose_embedder(self, error: ModelUnavailableError) -> None:
        self._host.notice_once(
            f"No embedder, so using keyword search only: {self._host.redactor.text(str(error))}."
        )

    def load_embedder(self) -> "Embedder | None":
        """Load the embedder anew. Unlike `embedder`, it raises if the model is unavailable."""
        settings = self._host.config.embedder
        if settings.provider == "none":
            return None
        if settings.provider == "onnx":
            name = settings.model or DEFAULT_EMBEDDER
            folder, card = self._cache.load(name, "embedder")
            from agentdb.search.local_models import OnnxEmbedder

            return OnnxEmbedder(name, folder, card, settings)
        from agentdb.providers.choice import routes_of
        from agentdb.search.remote_embedder import RemoteEmbedder

        if not settings.model:
            raise ConfigError(f'embedder.model is needed with the provider "{settings.provider}".')
        entry = ProviderEntry(
            settings.provider,
            base_url=settings.base_url,
            api_key=settings.api_key,
            api_key_env=settings.api_key_env,
        )
        route = routes_of(self._host, entry)[0]
        return RemoteEmbedder(settings, route.base_url, route.key)

    def load_scorer(self) -> Scorer | None:
        """Load the reranker anew. Unlike `scorer`, it raises if the model is unavailable."""
        settings = self._host.config.reranker
        if settings.model == "none":
            return None
        folder, card = self._cache.load(settings.model, "reranker")
        from agentdb.search.local_models import CrossEncoder, InstructionReranker

        reranker: Reranker = (
            InstructionReranker(folder, card, settings.instruction)
            if card.decoder
            else CrossEncoder(folder, card)
        )
        smoke_test(reranker, settings)
        is_default = settings.model == DEFAULT_RERANKER or card.fingerprint == _DEFAULT_WEIGHTS
        floor = _DEFAULT_RERANKER_FLOOR if is_default else 0.0
        return Scorer(reranker, floor if settings.floor is None else settings.floor)

    @property
    def _loading(self) -> threading.RLock:
        """This process's lock. A forked child needs its own, since the parent's may be held."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @property
    def _cache(self) -> "ModelCache":
        from agentdb.search.local_models import ModelCache  # it loads onnxruntime

        return ModelCache(self._host.cache_folder, self._host.root, self._host.listener)

    @lazy
    def _embedder(self) -> "Embedder | None":
        try:
            return self.load_embedder()
        except ModelUnavailableError as error:
            self.lose_embedder(error)
            return None

    @lazy
    def _scorer(self) -> Scorer | None:
        try:
            return self.load_scorer()
        except ModelUnavailableError as error:
            self._host.notice_once(f"No reranker, so results are not reranked: {error}.")
            return None
