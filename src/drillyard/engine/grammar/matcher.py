"""Following one turn through its grammar, a token at a time."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from drillyard.core.errors import RunError
from drillyard.core.tokenset import TokenSet

_MOST_REMEMBERED = 4096
# An ending that fits this often in a row is being read as text, which it will never end.
_MOST_REPEATS = 8

# JSON puts no limit on a number's exponent, and a float does. So the grammar allows two digits there.
_EXPONENT = re.compile(rb"\d[eE]\+?(\d{0,2})\Z")
_TOO_LARGE = re.compile(rb"\+?\d{3}")


class Grammar:
    """Compiled, and shared by the turns that have it. `endings` are the tokens that end part of a call, best first."""

    def __init__(self, tokenizer: LLTokenizer, start: LLMatcher, endings: Sequence[list[int]]) -> None:
        self.start = start
        self.stop_id = tokenizer.eos_token
        self._tokenizer = tokenizer
        self._endings = endings
        self._word = tokenizer.tokenize_bytes(b" word")
        self._known: dict[tuple[int, ...], TokenSet] = {}

    def allowed(self, state: LLMatcher, written: tuple[int, ...]) -> TokenSet:
        """The tokens that may follow `written`, which `state` has consumed."""
        if (allowed := self._known.get(written)) is None:
            allowed = TokenSet.from_bits(state.compute_bitmask())
            if state.is_error():
                raise RunError(f"The grammar failed. Set grpo.grammar = false. {state.get_error():.200}")
            if (exponent := _EXPONENT.search(self._tokenizer.decode_bytes(list(written[-5:])))) and self._in_number(
                state
            ):
                allowed = self._within_range(allowed, exponent[1])
            if allowed.few and allowed.size > 1:
                allowed = TokenSet.of(
                    [t for t in allowed.ids().tolist() if self._usual(state, t, allowed)] or allowed.ids()
                )
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[written] = allowed
        return allowed

    def _in_number(self, state: LLMatcher) -> bool:
        """After a digit and an `e`, a string would take another letter or be closed, and a number takes neither."""
        return not any(state.validate_tokens(self._tokenizer.tokenize_bytes(text)) for text in (b"a", b"A", b'"'))

    def _within_range(self, allowed: TokenSet, digits: bytes) -> TokenSet:
        mask = allowed.mask(self._tokenizer.vocab_size).copy()
        for token in allowed.ids().tolist():
            mask[token] = not _TOO_LARGE.match(digits + self._tokenizer.decode_bytes([token]))
        return TokenSet.from_bits(np.packbits(mask, bitorder="little").tobytes()) if mask.any() else allowed

    def _usual(self, state: LLMatcher, token: int, allowed: TokenSet) -> bool:
        """False for a token that only spells, in odd pieces, text that another allowed token leads to as well."""
        if token == self.stop_id or self._tokenizer.is_special_token(token):
            return True
        state.consume_token(token)
        # Special tokens are marked by a byte that no text holds.
        text = self._tokenizer.decode_bytes([token]) + state.compute_ff_bytes().partition(b"\xff")[0]
        state.rollback(1)
        usual = self._tokenizer.tokenize_bytes(text)[0]
        return usual == token or usual not in allowed

    def closing(self, state: LLMatcher, room: int, hint: list[int]) -> list[int] | None:
        """Few tokens that end the turn from `state`, with the stop token.

        None if they do not fit in `room`. Empty if the search is stuck, as it is in reasoning and in some patterns.
        """
        if hint and len(hint) <= room and state.validate_tokens(hint) == len(hint):
            return hint
        tokens, steps = list[int](), list[list[int]]()
        try:
            while not state.is_accepting():
                fitting = (ending for ending in self._endings if state.validate_tokens(ending) == len(ending))
                step = state.compute_ff_tokens() or next(fitting, []) or self._any(state)
                steps.append(step)
                if steps[-_MOST_REPEATS:] == [step] * _MOST_REPEATS:
                    return []
                if len(tokens) + len(step) >= room:
                    return None
                state.consume_tokens(step)
                tokens += step
            return [*tokens, self.stop_id] if len(tokens) < room else None
        finally:
            state.rollback(len(tokens))

    def in_text(self, state: LLMatcher) -> bool:
        """Whether a turn that may end at `state` is a plain reply. After a call, no word can follow."""
        return state.validate_tokens(self._word) == len(self._word)

    def _any(self, state: LLMatcher) -> list[int]:
        return TokenSet.from_bits(state.compute_bitmask()).ids()[:1].tolist()


class Matcher:
    """A sampler's `Constraint`. It keeps a way to close the call, and takes it once nothing longer would fit."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._state = grammar.start.deep_copy()
        self._written: tuple[int, ...] = ()
        self._closing: list[int] = []
        self._closes = False

    def allowed(self, guesses: Sequence[int] = ()) -> list[TokenSet]:
        if self._closes:
            return [TokenSet.of(self._closing[:1])]
        sets = [self._grammar.allowed(self._state, self._written)]
        for count, guess in enumerate(guesses, 1):
            if guess not in sets[-1]:
                break
            self._state.consume_token(guess)
            sets.append(self._grammar.allowed(self._state, (*self._written, *guesses[:count])))
        self._state.rollback(len(sets) - 1)
        return sets

    def take(self, token: int, room: int) -> int:
        if not self._closes:
            if token == self._grammar.stop_id:
                return token
            # A plain reply needs only its stop token, and reasoning has no closing. Both are left to run out.
            in_call = len(self._closing) > 1 or (bool(self._closing) and not self._grammar.in_text(self._state))
            self._state.consume_token(token)
            self._written += (token,)
            hint = self._closing[1:] if self._closing[:1] == [token] else self._closing
            closing = self._grammar.closing(self._state, room - 1, hint)
            if closing is not None or not in_call:
                self._closing = closing or []
                return token
            self._closes = True
        return self._closing.pop(0)
