"""Files that pandas, `datasets` and TRL write give what the same records give as JSON Lines."""

import datasets
import pandas as pd
import pytest

from ragged_ops.scoring.files.reading import read_records
from ragged_ops.scoring.layouts.fields import Fields
from tests.scoring.chat.conversations import assistant, call, user
from tests.scoring.layouts.reading import ids, shown
from tests.tiny_models import tiny_model, tiny_tokenizer

TABLES = {
    "calls": [
        {"messages": [user("Hi"), assistant("", tool_calls=[call("f", arguments)])]}
        for arguments in ({"port": "Oban"}, {"metal": "tin", "grams": 3})
    ],
    "reasoning": [
        {"prompt": [user("Hi")], "completion": [assistant("Yes", **fields)]}
        for fields in ({}, {"reasoning_content": "Hm"})
    ],
    "ids": [{"prompt_ids": ids("a"), "completion_ids": ids(text)} for text in ("b", "cd")],
    "alpaca": [
        {"instruction": "Hi", "output": "Yes", "input": "there", "history": [["A", "B"]]},
        {"instruction": "Hi", "output": "No", "input": None, "history": []},
    ],
    "sharegpt": [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "It's"}]}],
}
WRITERS = {
    "pandas.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", indent=1),
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "mixed.parquet": lambda rows, path: datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("table", TABLES)
def test_a_writers_file_gives_what_its_records_give(table, writer, tmp_path):
    rows, path = TABLES[table], tmp_path / writer
    WRITERS[writer](rows, path)
    expected = list(map(shown, rows))
    assert list(map(shown, read_records(path, columns=Fields().columns))) == expected
    if path.suffix == ".parquet":
        assert list(map(shown, pd.read_parquet(path).to_dict("records"))) == expected


def test_the_completions_that_grpo_logs_are_read_as_messages(tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    written = []

    def reward(completions, **_):
        written.extend(turn["content"] for (turn,) in completions)
        return [0.0] * len(completions)

    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 6}
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, log_completions=True, logging_steps=1, **sizes)
    prompts = datasets.Dataset.from_list([{"prompt": [user("hi")]}])
    GRPOTrainer(tiny_model("llama"), reward, config, prompts, processing_class=tiny_tokenizer()).train()
    read = [shown(entry) for entry in read_records(tmp_path / "completions" / "completions_00001.parquet")]
    assert read == [[f"<user>hi<eos><assistant>«{text}<eos>»"] for text in written] != []
