"""What the scorer makes of a record, as text."""

from itertools import groupby

from ragged_ops.scoring.encoding.tokens import Encoder
from ragged_ops.scoring.layouts.fields import Fields
from ragged_ops.scoring.records import RecordError, entries_of
from tests.scoring.chat.conversations import byte_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}<can {{ tool.function.name }}>{% endfor %}{{ style }}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}</call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
BYTES = byte_tokenizer(TEMPLATE)


def ids(text):
    return BYTES.encode(text)


def encoded(record, tokenizer=BYTES, preset=None, fields=None, **options):
    """Each completion's example and tokens."""
    examples = Fields(preset, fields, **options).examples(*entries_of([record]))
    sides = Encoder(tokenizer)(examples)
    for error in (side for side in sides if isinstance(side, RecordError)):
        raise error
    return list(zip(examples, sides, strict=True))


def shown(record, tokenizer=BYTES, **options):
    """Each completion's sequence, with its scored tokens in «»."""

    def runs(tokens):
        for scored, run in groupby(enumerate(tokens.ids), lambda pair: pair[0] in tokens.scored):
            text = tokenizer.decode([token for _, token in run])
            yield f"«{text}»" if scored else text

    return ["".join(runs(tokens)) for _, tokens in encoded(record, tokenizer, **options)]
