"""Example -> tokens: the ids that the model reads, and which of them are scored."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from ragged_ops.scoring.encoding.chat.conversation import Chat
from ragged_ops.scoring.encoding.chat.messages import joined_turns, messages_of, template_variables
from ragged_ops.scoring.encoding.sequence import IGNORED_LABEL, MAX_TEXT, Tokens, breaks_of, kept_positions, real_tokens
from ragged_ops.scoring.encoding.siblings import DPO_MAX_LENGTH, comparable, dpo_tokens
from ragged_ops.scoring.encoding.texts import runs, spells_its_text, without_spaces
from ragged_ops.scoring.layouts.example import Example, Messages
from ragged_ops.scoring.records import RecordError, common_prefix

Encode = Callable[[str], list[int]]
UNPREDICTED = (
    "nothing predicts the completion's first token, which is the first of the sequence: this tokenizer adds no BOS. "
    "Begin the text with a token of its own, such as the model's EOS, or give prompt_ids and completion_ids"
)

FOREIGN = (
    "the token ids do not spell the text beside them, so they may be another tokenizer's. "
    "Name the text, or else the ids, with --field"
)


class Encoder:
    """Turns examples into tokens. Without a tokenizer it takes only those that give ids."""

    def __init__(self, tokenizer: Any = None, max_length: int | None = None) -> None:
        self.tokenizer, self._chat, self._max_length = tokenizer, Chat(tokenizer), max_length
        self._opening = [] if tokenizer is None else _opening_tokens(tokenizer)

    def __call__(self, examples: list[Example]) -> list[Tokens | RecordError]:
        """For each of a record's completions, tokens whose score can be compared with the others', or its error."""
        if any(map(self._has_foreign_ids, examples)):  # all sides or none, since ids may end in an EOS
            examples = list(map(_without_ids, examples))
        return comparable(examples, self._tokens)

    def as_sampled(self, example: Example) -> Tokens:
        """Only the tokens that a sampler drew, to set beside its own log-probs."""
        if self._has_foreign_ids(example):
            raise RecordError(FOREIGN)
        return self._tokens(example)

    def _has_foreign_ids(self, example: Example) -> bool:
        text = example.as_text
        return not (text is None or self.tokenizer is None or spells_its_text(self.tokenizer, example, text))

    def _tokens(self, example: Example) -> Tokens:
        if example.error:
            raise example.error
        if isinstance(example.completion, tuple) and isinstance(example.prompt, tuple | None):
            return _from_ids(example, [*(example.prompt or ()), *example.completion])
        if self.tokenizer is None:
            raise RecordError("there is no tokenizer: give prompt_ids and completion_ids")
        if example.without_template and not self.tokenizer.chat_template:
            example = replace(example, prompt=example.without_template[0], completion=example.without_template[1])
        elif example.as_turn and isinstance(example.prompt, list) and isinstance(text := example.completion, str):
            text = text.removesuffix(self.tokenizer.eos_token or "")  # the template writes the end of turn
            example = replace(example, completion=[{"role": "assistant", "content": text}])
        tokens = self._from_text(example, partial(self._encode, opening=self._opening if example.add_bos else []))
        stated = example.prompt_length
        differs = stated is not None and tokens.scored and max(stated, 1) != tokens.scored[0]
        flags = (*tokens.flags, *example.flags, "retokenized", *(["prompt_length_differs"] if differs else []))
        return replace(tokens, flags=flags)

    def _from_text(self, example: Example, encode: Encode) -> Tokens:
        prompt, completion = example.prompt, example.completion
        if example.rival is not None:
            ids, start, flags = dpo_tokens(self.tokenizer, example, self._max_length or DPO_MAX_LENGTH)
            return _scored(ids, range(start, len(ids)), flags)
        if isinstance(completion, list):
            turns, first = joined_turns(prompt, completion)
            tokens = self._chat.conversation(turns, first, template_variables(example.chat), encode)
            return self._without_end_of_turn(tokens, example.ends_after) if example.ends_after else tokens
        if prompt is None:
            ids = encode(str(completion))
            start = len(encode(""))
            return replace(_scored(ids, range(start, len(ids))), flags=())
        if isinstance(prompt, tuple):
            ids = list(compress(prompt, real_tokens(example)))
            whole = ids + self._continuation(ids, str(completion))
            return _scored(whole, range(len(ids), len(whole)))
        text, flags = self._prompt_text(prompt, example)
        ids = encode(text)
        if isinstance(completion, tuple):
            if 0 in (example.attention_mask or ()):
                raise RecordError("attention_mask marks padding, but the prompt is not ids: give prompt_ids")
            whole = [*ids, *completion]
            return _scored(whole, kept_positions(example, whole, len(ids)), flags)
        # The text is encoded whole, as the model would meet it, so a token may span the prompt's end.
        whole = encode(text + completion)
        start = common_prefix(ids, whole)
        if ids and not start:
            raise RecordError(UNPREDICTED)
        if completion and start == len(whole):
            raise RecordError("the tokenizer drops the whole completion: give prompt_ids and completion_ids")
        tokens = _scored(whole, range(start, len(whole)), flags + ("boundary_merged",) * (start < len(ids)))
        if isinstance(prompt, str) and text.endswith(" ") and not example.stripped:
            return replace(tokens, spaces_start=max(common_prefix(encode(text.rstrip(" ")), whole), 1))
        return tokens

    def _prompt_text(self, prompt: str | Messages, example: Example) -> tuple[str, tuple[str, ...]]:
        if isinstance(prompt, str) and example.stripped:
            return self._chat.restored_prompt(prompt, str(example.completion), template_variables(example.chat))
        if isinstance(prompt, str):
            return prompt, ()
        return self._chat.prompt(messages_of("prompt", prompt), template_variables(example.chat))

    def _continuation(self, ids: list[int], text: str) -> list[int]:
        """Alone, a text may be given a leading space, so it is encoded after something that it does not merge with."""
        ending = self.tokenizer.decode([token for token in ids[-4:] if 0 <= token < len(self.tokenizer)])
        for before in (ending, "\n", "\0"):
            known, whole = self._encode(before, []), self._encode(before + text, [])
            if whole[: len(known)] == known:
                return whole[len(known) :]
        return self._encode(text, [])

    def _without_end_of_turn(self, tokens: Tokens, texts: Sequence[str]) -> Tokens:
        """Only as many of the scored tokens as it takes to spell `texts`. Templates trim white space."""

        def spell_them(count: int) -> bool:
            rest = without_spaces(self.tokenizer.decode([tokens.ids[at] for at in tokens.scored[:count]]))
            for text in filter(None, map(without_spaces, texts)):
                _, found, rest = rest.partition(text)
                if not found:
                    return False
            return True

        count = bisect_left(range(len(tokens.scored) + 1), True, lo=1, key=spell_them)
        if count > len(tokens.scored):
            raise RecordError(
                "the reply has no end of turn, and its own end cannot be found among the tokens: give ids"
            )
        return replace(tokens, scored=tokens.scored[:count])

    def _encode(self, text: str, opening: list[int]) -> list[int]:
        if len(text) > MAX_TEXT:
            raise RecordError(f"a record's text may have at most {MAX_TEXT:,} characters; this has {len(text):,}")
        try:
            text.encode()
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # the tokenizers library raises the base class
            raise RecordError(f"the text cannot be tokenised: {error}") from error
        return ids if ids[: len(opening)] == opening else opening + ids


def _opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text, such as BOS. What it puts after one was never generated."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    added = encoding["special_tokens_mask"]
    return list(encoding["input_ids"][: common_prefix(added, [1] * len(added))])


def _scored(ids: list[int], wanted: Sequence[int], flags: tuple[str, ...] = (), breaks: tuple[int, ...] = ()) -> Tokens:
    """Nothing predicts a sequence's first token. With no other token, a log-prob of 0 would win any ranking."""
    firsts = {0, *breaks}
    scored = [position for position in wanted if position not in firsts]
    if wanted and not scored:
        raise RecordError(UNPREDICTED)
    return Tokens(ids, scored, (*flags, *(["first_token_unscored"] if len(scored) < len(wanted) else [])), breaks)


def _without_ids(example: Example) -> Example:
    """Its text in place of its ids, unless only the ids say which tokens are scored."""
    if (text := example.as_text) is None:
        return example
    kept = [at for at, value in enumerate(example.loss_mask or ()) if value not in (0, IGNORED_LABEL)]
    if text.error or text.prompt is None or len(runs(kept)) > 1:
        return replace(example, error=RecordError(FOREIGN))
    return replace(text, flags=(*text.flags, "ids_ignored"))


def _from_ids(example: Example, given: list[int]) -> Tokens:
    """The ids as they are given, less their padding."""
    real = real_tokens(example)
    ids, start = list(compress(given, real)), example.prompt_length
    if example.prompt is not None:
        stated, width = start, len(example.prompt)
        start = sum(real[:width])
        if stated not in (None, start, width):
            raise RecordError(f"the prompt had {stated} tokens, but {start} ids are given for it")
    elif start and start > len(ids):
        raise RecordError(f"prompt_length is {start}, but there are only {len(ids)} tokens")
    elif start and not all(real[:start]):
        raise RecordError("the prompt is padded, so prompt_length may or may not count the padding: give a loss_mask")
    return _scored(ids, kept_positions(example, ids, start or 0), breaks=breaks_of(example, len(ids)))
