"""`--checkpoints`, on a real builtin replica."""

import json
import os
import shutil
from pathlib import Path

from abreast import Run
from abreast.checkpoint_files import locate
from tests.engine.test_updates import trained
from tests.engine.tiny import save_model
from tests.fakes.command import abreast

FLAGS = "--max-tokens", 4, "--engine-arg", "cache_tokens=16384", "--engine-arg", "device=cpu"


async def test_each_checkpoint_gets_the_run_that_it_would_get_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = folder = save_model("llama", "base")
    for step in (20, 100):
        folder = trained(folder, Path(f"out/checkpoint-{step}"))
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Hello", "answer": "5"}))
    torn = Path(trained(base, Path("out/checkpoint-50")))
    os.truncate(torn / "model.safetensors", 1000)
    command = "eval", base, "rows.jsonl", *FLAGS
    ended = await abreast(
        *command, "--checkpoints", "out/checkpoint-*", "--log-dir", "logs", "--out", "o"
    )
    assert ended.status == 2, ended.err
    assert f"{torn} is left out: {torn}/model.safetensors is torn" in ended.err
    shutil.rmtree(torn)
    table = ended.out.rpartition("Scores, with")[2]
    assert table.index("base") < table.index("checkpoint-20") < table.index("checkpoint-100")
    assert ended.err.count("builtin replica;") == 1
    for name in ("base", "out/checkpoint-20", "out/checkpoint-100"):
        [start] = Run(f"o/{Path(name).name}").record.starts
        assert start.info.fingerprint == locate(name).fingerprint()

    alone = await abreast("eval", folder, "rows.jsonl", *FLAGS, "--out", "o/checkpoint-100")
    assert (alone.status, Run("o/checkpoint-100").summary.reused) == (0, 1)

    ended = await abreast("eval", base, "--checkpoints", "out/checkpoint-20", "out/checkpoint-100")
    assert (ended.status, "name a file or a task too" in ended.err) == (2, True)

    again = await abreast(*command, "--checkpoints", "out/checkpoint-*", "--out", "o")
    assert again.status == 0, again.err
    assert again.out.endswith(table) and "builtin replica;" not in again.err

    Path("out/logs").mkdir()
    mistakes = {
        "absent-*": "matches no folder",
        "out/*": "no safetensors",
        "out": "try --checkpoints 'out/checkpoint-*'",
    }
    for pattern, message in mistakes.items():
        ended = await abreast(*command, "--checkpoints", pattern)
        assert (ended.status, message in ended.err) == (2, True)
