"""Runs the nodes' example workflow in a browser, and takes the picture for their README.

    python tests/manual/comfyui_browser.py COMFYUI FOLDER CHROMIUM PICTURE.png

It needs playwright, besides all that comfyui_nodes.py does. The browser reaches nothing but the loopback address.
"""

import json
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.comfyui import CLIP, PACK, serving, write_models

OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# The small models have no T5, and would take long at full size.
WIDGETS = {"DualCLIPLoader": [CLIP, CLIP, "sd3", "default"], "EmptySD3LatentImage": [128, 128, 1]}
RUN = """async workflow => {
    await app.loadGraphData(workflow);
    const end = new Promise(resolve => {
        for (const kind of ["execution_success", "execution_error"])
            app.api.addEventListener(kind, () => resolve(kind));
    });
    await app.queuePrompt(0);
    return end;
}"""


def run_example(url, chromium, picture):
    workflow = json.loads((PACK / "example_workflows" / "Bake LoRAs into Flux.json").read_text())
    for node in workflow["nodes"]:
        node["widgets_values"] = WIDGETS.get(node["type"], node.get("widgets_values"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1600, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(300_000)
        page.request.post(f"{url}/settings", data={"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
        assert page.request.get(f"{url}/workflow_templates").json()[PACK.name] == ["Bake LoRAs into Flux"]
        page.goto(url)
        page.wait_for_function("!!window.app?.extensionManager?.workflow?.activeWorkflow", polling=1000)
        page.wait_for_timeout(5000)
        assert page.evaluate(RUN, workflow) == "execution_success"
        page.get_by_text("ink: 27 tensors").wait_for()
        page.get_by_text("Saved flux-ink").wait_for()
        page.wait_for_timeout(5000)
        page.screenshot(path=picture)


def main():
    comfyui, folder, chromium, picture = (Path(argument).absolute() for argument in sys.argv[1:])
    if not (folder / "models").exists():
        write_models(folder)
    with serving(comfyui, folder) as server:
        run_example(server.url, chromium, picture)


if __name__ == "__main__":
    main()
