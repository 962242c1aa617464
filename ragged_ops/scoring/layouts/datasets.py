"""The layouts of public datasets: preference pairs, HH-RLHF, ShareGPT and Alpaca."""

import re
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from ragged_ops.scoring.layouts.example import Example, Messages
from ragged_ops.scoring.layouts.paths import Several, find, plain, spelled
from ragged_ops.scoring.layouts.trainers import chat_fields
from ragged_ops.scoring.layouts.turns import conversation, decoded, function_tools, message, role_at, with_system
from ragged_ops.scoring.layouts.values import SYSTEM, Source, Values, attempt, found, list_of, text_of, texts_in
from ragged_ops.scoring.records import RecordError, common_prefix

PAIR = "chosen,rejected"
PAIR_IDS = "chosen_ids,rejected_ids|chosen_input_ids,rejected_input_ids"
OTHER_CHOSEN = "chosen_messages|chosen_response|preferred_output"
OTHER_REJECTED = "rejected_messages|rejected_response|non_preferred_output"
CONVERSATION = "conversations|conversation"
ALPACA_OPENING = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
ALPACA_WITH_INPUT = ", paired with an input that provides further context"
_SIDE = re.compile("(chosen|rejected)(ids|inputids|messages|response)?")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")


def pair_keys(record: Source) -> list[str]:
    """The keys under which a record holds both sides of a pair, or none."""
    matches = {key: _SIDE.fullmatch(plain(str(key))) for key, value in record.items() if value is not None}
    sides = {key: match[1] for key, match in matches.items() if match}
    return list(sides) if len(set(sides.values())) == 2 else []


def is_preference(record: Source) -> bool:
    if find(record, "rejected|rejected_ids|rejected_input_ids") is not None:
        return find(record, "chosen|chosen_ids|chosen_input_ids") is not None
    return bool(find(record, OTHER_REJECTED) and find(record, f"{OTHER_CHOSEN}|messages"))


def preference(record: Source) -> Values:
    """Two completions of a prompt, or two whole conversations. TRL's trainers add their token ids."""
    if find(record, PAIR) is None and find(record, OTHER_REJECTED):
        return preference(_respelled(record)) | {"whole_turn": True, "label": Several(PAIR.split(","))}
    pair, ids = find(record, PAIR), find(record, PAIR_IDS)
    values = {"prompt": find(record, "prompt"), "completion": pair, "messages": attempt(_wholes, pair)}
    if pair and values["prompt"] is None and role_at(conversation(pair[0]), 0) not in ("system", "user"):
        asked = conversation(find(record, "prompt_messages|messages"))  # as Axolotl keeps a pair's prompt
        if role_at(asked, -1) not in (None, "assistant"):
            values |= {"prompt": asked, "completion": _pair(record), "whole_turn": True}
    if (labels := find(record, "chosen_labels,rejected_labels")) and ids:  # ORPO and CPO: each holds the prompt too
        masks = find(record, "chosen_attention_mask,rejected_attention_mask")
        values |= {"token_ids": ids, "loss_mask": labels, "attention_mask": masks}
    elif (prompt_ids := spelled(find(record, "prompt_ids|prompt_input_ids"))) is not None and ids:
        masks = find(record, "chosen_attention_mask,rejected_attention_mask")
        values |= {"prompt_ids": prompt_ids, "completion_ids": ids, "loss_mask": masks}
        values |= found(record, prompt_mask="prompt_mask|prompt_attention_mask")
    elif ids and not pair:  # the reward trainer's are whole, so their prompt is what they share
        whole: list[Any] = [list_of("each of the pair's ids", spelled(each), "integers") for each in ids]
        values |= {"token_ids": Several(whole), "prompt_length": common_prefix(*whole)}
    return values | chat_fields(record)


def _respelled(record: Source) -> Source:
    """A pair of ms-swift's or of OpenAI's, under TRL's names. ms-swift's `messages` are the chosen conversation."""
    own = found(record, chosen=OTHER_CHOSEN, rejected=OTHER_REJECTED)
    own |= found(record, prompt="input.messages|prompt", tools="input.tools|tools")
    if own["chosen"] is None:
        turns = own["chosen"] = list_of("messages", conversation(find(record, "messages")), "messages")
        if role_at(conversation(own["rejected"]), 0) not in ("system", "user"):  # it replaces only the last reply
            start = max((at + 1 for at in range(len(turns)) if role_at(turns, at) != "assistant"), default=0)
            own |= {"prompt": turns[:start], "chosen": turns[start:]}
    return {**record, **own}


def trl_dpo(record: Source) -> Values:
    """The trainer tokenises a pair afresh. A text prompt beside two whole conversations only repeats their start."""
    if not (pair := find(record, PAIR)):
        return preference(record)
    if role_at(decoded(pair[0]), 0) in ("system", "user") and isinstance(decoded(find(record, "prompt")), str):
        return {"messages": pair} | chat_fields(record)
    whole = "messages" if role_at(decoded(pair[0]), 0) else "text"
    return {"prompt": find(record, "prompt"), "completion": pair, whole: pair, "whole_turn": True} | chat_fields(record)


def as_rivals(examples: list[Example]) -> list[Example]:
    """Each side with the other, and with no prompt, the one that the trainer splits off."""
    prompt, sides = examples[0].prompt, list[Any](each.completion for each in examples)
    if error := next((each.error for each in examples if each.error), None):
        return [replace(each, error=error) for each in examples]
    if isinstance(sides[0], tuple):
        return examples
    if len(sides) != 2 or not (prompt is not None or all(sides)) or len({*map(type, [prompt or sides[0], *sides])}) > 1:
        error = RecordError(
            "DPOTrainer needs a chosen and a rejected that, like any prompt, are all text or all messages"
        )
        return [replace(each, error=error) for each in examples]
    if prompt is None:
        cut = common_prefix(*sides)
        cut -= cut == min(map(len, sides)) or sides[0][cut - 1] == " "
        prompt, sides = sides[0][:cut], [side[cut:] for side in sides]
    pairs = zip(examples, sides, reversed(sides), strict=True)
    return [replace(each, prompt=prompt, completion=own, rival=rival) for each, own, rival in pairs]


def _wholes(pair: Several | None) -> Several | None:
    if pair and all(isinstance(decoded(each), str) for each in pair):
        raise RecordError(
            "chosen and rejected are texts, and there is no prompt. Name one with --field prompt=PATH or "
            f"--prompt-template, and add --chat for a chat model; if each text holds its own, say --field text={PAIR}"
        )
    return pair


def is_hh_rlhf(record: Source) -> bool:
    starts = [_SPEAKER.match(each) if isinstance(each, str) else None for each in find(record, PAIR) or [None]]
    return all(start and start[1] == "Human" for start in starts) and not find(record, "prompt")


def hh_rlhf(record: Source) -> Values:
    """Two transcripts. The prompt is all that comes before the last turn of the assistant that both begin."""
    texts = [text_of(name, find(record, name)) for name in ("chosen", "rejected")]
    asked = [each for each in _SPEAKER.finditer(texts[0], 0, common_prefix(*texts)) if each[1] == "Assistant"]
    if not asked:
        raise RecordError("chosen and rejected must be transcripts that agree up to some 'Assistant:'")
    start, end = asked[-1].span()
    replies = [_transcript(text[start:]) for text in texts]
    # As one text, a reply with further turns would have the human's words scored.
    rests = [text[end:] if len(turns) == 1 else None for text, turns in zip(texts, replies, strict=True)]
    return {
        "prompt": _transcript(texts[0][:start]),
        "completion": Several(replies),
        "plain_prompt": texts[0][:end],
        "plain_completion": Several(rests),
    }


def _transcript(text: str) -> Messages:
    parts = _SPEAKER.split(text)[1:]
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [message(role, said.removeprefix(" ")) for role, said in zip(roles, parts[1::2], strict=True)]


def is_sharegpt(record: Source) -> bool:
    """Unless a pair beside the conversation has a prompt of its own."""
    chosen = attempt(conversation, find(record, "chosen"))
    if chosen and (find(record, "prompt") or role_at(chosen, 0) in ("system", "user")):
        return False
    return isinstance(decoded(find(record, CONVERSATION)), list)


def sharegpt(record: Source) -> Values:
    """A conversation, or the prompt of a `chosen` and a `rejected` turn."""
    turns = attempt(_sharegpt_turns, record)
    values = _chat_fields(record)
    if role_at(turns, 0) == "system" and "<tools>" in str(turns[0].get("content")):
        values["tools"] = None  # Hermes-style sets have written them into the system prompt already
    if pair := _pair(record):
        return values | {"prompt": turns, "completion": pair, "whole_turn": True}
    return values | {"messages": turns}


def _sharegpt_turns(record: Source) -> Any:
    return with_system(find(record, SYSTEM), conversation(find(record, CONVERSATION)))


def is_alpaca(record: Source) -> bool:
    if find(record, "instruction") is None:
        return False
    if pair := _pair(record):
        return not find(record, "prompt") and all(isinstance(each, str) for each in pair)
    return find(record, "output") is not None


def alpaca(record: Source) -> Values:
    """An instruction and its input are one message of the user. With no template, they take Alpaca's own prompt."""
    prompts = attempt(_alpaca_prompts, record)
    turns, text = (prompts, None) if isinstance(prompts, RecordError) else prompts
    reply = _pair(record) or find(record, "output")
    return {"prompt": turns, "plain_prompt": text, "completion": reply, "whole_turn": True} | _chat_fields(record)


def _alpaca_prompts(record: Source) -> tuple[Messages, str]:
    instruction, given = (text_of(name, find(record, name)) for name in ("instruction", "input"))
    system = "".join(texts_in(with_system(find(record, SYSTEM), [])))
    turns, text = [], (system or ALPACA_OPENING.format(ALPACA_WITH_INPUT if given else "")) + "\n\n"
    for pair in list_of("history", decoded(find(record, "history")) or [], "pairs"):
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, str) for each in pair)):
            raise RecordError(f"history must hold pairs of an instruction and its output, not {brief(pair)}")
        turns += [message("user", pair[0]), message("assistant", pair[1])]
        text += f"### Instruction:\n{pair[0]}\n\n### Response:\n{pair[1]}\n\n"
    turns.append(message("user", "\n".join(filter(None, (instruction, given)))))
    text += f"### Instruction:\n{instruction}\n\n" + (f"### Input:\n{given}\n\n" if given else "") + "### Response:\n"
    return with_system(system, turns), text


def _pair(record: Source) -> Several | None:
    """Each as text or as messages. A table's empty cells are no pair."""
    pair = find(record, PAIR) or ()
    turns = [attempt(conversation, each) for each in pair]
    own = (read if role_at(read, 0) else each for each, read in zip(pair, turns, strict=True))
    return Several(own) if any(pair) else None


def _chat_fields(record: Source) -> Values:
    return chat_fields(record) | {"tools": function_tools(find(record, "tools|functions"))}
