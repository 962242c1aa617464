import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
USER = """
import json
import ragged_ops as ro
from ragged_ops.testing import assert_conforms

config = ro.load_config("ops.yaml").logprob
module = ro.build(config)
assert_conforms(backend="precise", backend_options={"columns": 50})
print(json.dumps([module.backend, module.options.columns, ro.explain(ro.LogProbConfig(vocab_size=9)).backend]))
"""


def test_the_example_plugin_installs_is_selected_by_config_and_conforms(tmp_path):
    source = shutil.copytree(ROOT / "registry/example-plugin", tmp_path / "source")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    (tmp_path / "ops.yaml").write_text("logprob: {vocab_size: 9, backend: precise, backend_options: {columns: 4}}")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", USER], cwd=tmp_path, env=environment)
    backend, columns, automatic = json.loads(printed)
    assert (backend, columns) == ("precise", 4)
    assert automatic != "precise"
