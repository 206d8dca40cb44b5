"""In a real Jupyter kernel."""

import os

import pytest
from jupyter_client.manager import start_new_kernel

from tests.helpers import ROOT, assert_equal, checkpoints, noisy_job, on_disk

SETUP = f"""
import sys, time
sys.path.insert(0, {str(ROOT)!r})
import torch
from tests.helpers import Hooks, noisy_job
from treadle.training.trainer import engine_of
torch.set_num_threads(1)

def pause(trainer, record):
    if record["step"] == 4:
        print("paused", flush=True)
        while engine_of(trainer).running.requests.signal is None:
            time.sleep(0.01)

def job():
    return noisy_job(workers=1, trainer={{"progress": True, "callbacks": [Hooks(on_step=pause)]}})
"""


@pytest.mark.slow
def test_progress_and_plots_show_and_an_interrupt_saves():
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    manager, client = start_new_kernel(env=environment)

    def run(code):
        messages = []

        def hear(message):
            messages.append((message["msg_type"], message["content"]))
            if "paused" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=hear, timeout=120)["content"], messages

    try:
        assert run(SETUP)[0]["status"] == "ok"
        assert (run("job().fit(run_dir='run')")[0]["ename"], checkpoints("run")[-1].stem) == (
            "KeyboardInterrupt",
            "step-00000004",
        )
        _, messages = run("history = job().fit(run_dir='run')")
        bars = [content["data"]["text/html"] for kind, content in messages if kind == "update_display_data"]
        assert '<progress value="9" max="9">' in bars[-1]
        assert "Finished at step 9" in "".join(content.get("text", "") for _, content in messages)
        for cell in ("history.plot()", "history.plot();", "figure = history.plot()"):
            assert sum("image/png" in content.get("data", ()) for _, content in run(cell)[1]) == 1, cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    noisy_job().fit(run_dir="reference")
    assert_equal(on_disk("run"), on_disk("reference"))
