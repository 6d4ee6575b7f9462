"""A LitServe server: `MODE SPEC PORT FLEET_JSON`. It keeps the engines' counters in a file."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import litserve

from abreast import blocking
from abreast.integrations.litserve import AbreastAPI, BatchedAbreastAPI


class Watch(litserve.Callback):
    def on_after_setup(self, lit_api, **_):
        def write():
            while True:
                counters = blocking.run(lit_api.fleet.counters())
                keepers = [worker.pid for worker in lit_api.fleet.workers()]
                Path("next.json").write_text(json.dumps(counters | {"keepers": keepers}))
                os.replace("next.json", "counters.json")
                time.sleep(0.05)

        threading.Thread(target=write, daemon=True).start()


if __name__ == "__main__":
    mode, spec, port, fleet = sys.argv[1:]
    options = {"fleet": json.loads(fleet), "sampling": {"temperature": 0}}
    options |= {"spec": litserve.OpenAISpec()} if spec == "stock" else {}
    model = options["fleet"].pop("model")
    if mode == "async":
        api = AbreastAPI(model, **options)
    else:
        api = BatchedAbreastAPI(model, max_batch_size=8, batch_timeout=1, **options)
    server = litserve.LitServer(api, accelerator="cpu", callbacks=[Watch()])
    server.run(host="127.0.0.1", port=int(port), generate_client_file=False, log_level="warning")
