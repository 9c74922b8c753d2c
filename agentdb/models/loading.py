"""The host's embedder and reranker, loaded on first use. Without one, work goes on and says so."""

import os
import threading
from typing import TYPE_CHECKING

from agentdb.base.lazy import lazy
from agentdb.errors import ConfigError, ModelUnavailableError
from agentdb.host import Host
from agentdb.host.settings import DEFAULT_RERANKER, ProviderEntry
from agentdb.models.model_cache import ModelCache
from agentdb.models.scorer import Reranker, Scorer, smoke_test

if TYPE_CHECKING:
    from agentdb.models.vectors import Embedder

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# 95% of the relevant abstracts of SciFact's training split score above this.
_DEFAULT_RERANKER_FLOOR = -6.0
_DEFAULT_WEIGHTS = "821d1aa69520101d"  # the same model, when a folder holds it


class Models:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._locks: dict[int, threading.RLock] = {}

    @property
    def embedder(self) -> "Embedder | None":
        with self._loading:
            return self._embedder

    @property
    def scorer(self) -> Scorer | None:
        with self._loading:
            return self._scorer

    def scorer_for(self, text: str) -> Scorer | None:
        """None too if the reranker cannot read this query or task."""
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
        """Raises where `embedder` would fall back."""
        settings = self._host.config.embedder
        if settings.provider == "none":
            return None
        if settings.provider == "onnx":
            name = settings.model or DEFAULT_EMBEDDER
            folder, card = self._cache.load(name, "embedder")
            from agentdb.models.onnx_embedder import OnnxEmbedder

            return OnnxEmbedder(name, folder, card, settings)
        from agentdb.models.remote_embedder import RemoteEmbedder
        from agentdb.providers.choice import routes_of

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
        """Raises where `scorer` would fall back."""
        settings = self._host.config.reranker
        if settings.model == "none":
            return None
        folder, card = self._cache.load(settings.model, "reranker")
        from agentdb.models.cross_encoder import CrossEncoder
        from agentdb.models.instruction_reranker import InstructionReranker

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
        """One for each process: at a fork, a thread that the child lacks may be holding it."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    @property
    def _cache(self) -> ModelCache:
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
