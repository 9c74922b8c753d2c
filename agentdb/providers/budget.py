"""Ceilings on dollars, tokens and turns, shared by a run and its children."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from agentdb.base.records import Spend
from agentdb.host.settings import Ceilings

Ceiling = Literal["usd", "tokens", "turns"]
Pricer = Callable[[int, int], float | None]  # input and output tokens to the most they can cost

_SMALLEST_REPLY = 16  # tokens; OpenAI accepts no lower cap


class BudgetExhausted(Exception):
    def __init__(self, budget: "Budget", ceiling: Ceiling, needed: float) -> None:
        self.budget = budget
        self.ceiling: Ceiling = ceiling
        self.needed = needed  # a ceiling that would let the next call run in full


@dataclass(frozen=True)
class Allowance:
    max_output: int
    if_cut: BudgetExhausted | None  # to raise if the reply runs into a cap that the budget set


class Budget:
    def __init__(self, ceilings: Ceilings, within: "Budget | None" = None) -> None:
        """`within` is a larger budget, such as a batch's, which must have room too."""
        self.ceilings = ceilings
        self.spent = Spend()
        self.was_met = False
        self._within = within
        self._held: list[Spend] = []
        self._changed = threading.Condition()

    @property
    def share_left(self) -> float:
        """The share that is left of whichever ceiling is nearest."""
        spent, most = self.spent, self.ceilings
        used = (
            spent.usd / most.usd if most.usd else 0,
            spent.tokens / most.tokens,
            spent.turns / most.turns,
        )
        return 1 - max(used)

    def take_turn(self) -> None:
        with self._changed:
            if self.spent.turns >= self.ceilings.turns:
                raise BudgetExhausted(self, "turns", self.spent.turns + 1)
            if self._within:
                self._within.take_turn()
            self.spent.turns += 1

    def charge(self, tokens: int, usd: float | None) -> None:
        with self._changed:
            self.spent.tokens += tokens
            self.spent.usd += usd or 0.0
        if self._within:
            self._within.charge(tokens, usd)

    @contextmanager
    def reserve(self, input_tokens: int, max_output: int, price: Pricer) -> Iterator[Allowance]:
        """Hold the most that a call can use. Charge what it did use before leaving the block."""
        with self._changed:
            # Calls in flight usually give back most of what they hold, so wait rather than cut.
            while (allowance := self._allow(input_tokens, max_output, price)).if_cut and self._held:
                self._changed.wait()
            if allowance.if_cut and allowance.max_output < min(_SMALLEST_REPLY, max_output):
                raise allowance.if_cut
            usd = price(input_tokens, allowance.max_output) or 0.0
            held = Spend(usd, input_tokens + allowance.max_output)
            self._held.append(held)
        try:
            if self._within:
                with self._within.reserve(input_tokens, allowance.max_output, price) as outer:
                    yield outer if outer.if_cut else allowance
            else:
                yield allowance
        finally:
            with self._changed:
                self._held.remove(held)
                self._changed.notify_all()

    def _allow(self, input_tokens: int, max_output: int, price: Pricer) -> Allowance:
        usd = self.spent.usd + sum(held.usd for held in self._held)
        tokens = self.spent.tokens + sum(held.tokens for held in self._held) + input_tokens
        allowance = Allowance(max_output, None)
        if tokens + max_output > self.ceilings.tokens:
            shortfall = BudgetExhausted(self, "tokens", tokens + max_output)
            allowance = Allowance(self.ceilings.tokens - tokens, shortfall)
        full = price(input_tokens, max_output)
        if full is None:  # some providers tell the cost only afterwards
            if usd > 0 and usd >= self.ceilings.usd:
                return Allowance(0, BudgetExhausted(self, "usd", usd))
        elif full > 0 and usd + full > self.ceilings.usd:
            fixed = price(input_tokens, 0) or 0.0
            share = (self.ceilings.usd - usd - fixed) / (full - fixed) if full > fixed else 0
            if (affordable := int(share * max_output)) < allowance.max_output:
                allowance = Allowance(affordable, BudgetExhausted(self, "usd", usd + full))
        return allowance
