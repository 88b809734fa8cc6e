"""Holding sequences to their grammars."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from kvmesh.errors import InvalidRequest, RequestError, first_line
from kvmesh.request import Request
from kvmesh.scheduler.sequence import Sequence
from kvmesh.text.matching import explain, load_vocabulary

_COMPILERS = 4


class Guides:
    """Grammars compile on threads of their own, while their sequences are `paused`.

    `post` has the engine's thread call something, and `fail` ends a sequence from that thread.
    """

    def __init__(
        self,
        post: Callable[[Callable[[], None]], None],
        fail: Callable[[Sequence, RequestError], None],
    ) -> None:
        self._post = post
        self._fail = fail
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar")  # the waiting line bounds it
        self._guides = WeakKeyDictionary[Sequence, _Guide]()

    def start(self, sequence: Sequence, request: Request) -> None:
        """From any thread."""
        job = self._compilers.submit(lambda: None if sequence.done else _Guide(sequence, request))
        job.add_done_callback(lambda job: self._post(partial(self._on_compiled, sequence, job)))

    def advance(self, sequence: Sequence) -> None:
        try:
            self._guides[sequence].advance(sequence)
        except InvalidRequest as error:
            self._fail(sequence, error)

    def _on_compiled(self, sequence: Sequence, job: "Future[_Guide | None]") -> None:
        if isinstance(error := job.exception(), RequestError):
            self._fail(sequence, error)
        elif error:
            self._fail(sequence, RequestError(f"cannot compile the grammar: {first_line(error)}"))
        elif guide := job.result():
            self._guides[sequence], sequence.paused = guide, False


class _Guide:
    """Keeps a sequence's `mask` and `ending` in step with its tokens, or raises InvalidRequest.

    A stop token is allowed only where the text so far matches. Once nothing else can follow, the
    grammar overrules `min_tokens` and `ignore_eos`: the next token is a stop token or an EOS.
    """

    def __init__(self, sequence: Sequence, request: Request) -> None:
        """This compiles, which can take seconds."""
        assert request.sampling
        self._vocabulary = vocabulary = load_vocabulary(request.vocabulary)
        self._matcher = vocabulary.matcher(request.sampling.grammar)
        self._matcher.consume_tokens(list(request.output))
        self._shortest = sequence.prompt_length + request.sampling.min_tokens
        self._stops = self._mask_of(request.sampling.stop_token_ids)
        self._text = ~(self._stops | self._mask_of([vocabulary.tokenizer.eos_token]))
        self._constrain(sequence)

    def advance(self, sequence: Sequence) -> None:
        self._matcher.consume_token(sequence.tokens[-1])
        self._constrain(sequence)

    def _constrain(self, sequence: Sequence) -> None:
        matcher = self._matcher
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8) & self._text
        if matcher.is_error():
            raise InvalidRequest(f"the grammar failed ({explain(matcher.get_error())}); change it")
        matches, sequence.ending = matcher.is_accepting(), not mask.any()
        if sequence.ending and not matches:
            raise InvalidRequest("the grammar needs a stop token for its text; drop stop_token_ids")
        if sequence.ending:
            mask = self._stops | self._mask_of(self._vocabulary.eos_token_ids)
        elif matches and len(sequence.tokens) >= self._shortest:
            mask |= self._stops
        sequence.mask = mask.tobytes()

    def _mask_of(self, ids: Collection[int]) -> np.ndarray:
        bits = np.zeros(-(-self._vocabulary.tokenizer.vocab_size // 32) * 32, bool)
        bits[list(ids)] = True
        return np.packbits(bits, bitorder="little")
