"""Stores what users store, for later releases to open. With the release installed, in tests/:

python -m released.store RELEASE'S_CHECKOUT released/format-N
"""

import re
import sys
import tempfile
from pathlib import Path

import torch

from foldnorm import fingerprints

from released.models import MODELS, results_of


def store_model(folder):
    model = MODELS[folder.name]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.uniform_(0.5, 1.5)
    inputs = torch.randn(2, 8, 2, 8), torch.rand(2, 8, 2, 8)
    model(*inputs)  # which moves the running variances
    model.eval()
    torch.save({"inputs": inputs, "results": results_of(model, *inputs)}, folder / "expected.pt")
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    program = torch.export.export(model, inputs)
    # After its decompositions, a program names the kernels' own operators.
    for name, each in {"exported": program, "decomposed": program.run_decompositions()}.items():
        for node in each.graph.nodes:
            node.meta.pop("stack_trace", None)  # which has this machine's paths
        torch.export.save(each, folder / f"{name}.pt2")


def store_fingerprints(folder):
    with tempfile.NamedTemporaryFile("w", suffix=".fps") as file:
        rows = (bytes(row).hex() for row in torch.randint(256, (9, 8)).tolist())
        file.writelines(["#FPS1\n", *(f"{row}\tm{i}\n" for i, row in enumerate(rows))])
        file.flush()
        read = fingerprints.read_fps(file.name)
    found = (
        fingerprints.top_k(read.packed, read.packed, 3),
        fingerprints.within(read.packed, read.packed, 0.35),
    )
    torch.save((read, *found), folder / "fingerprints.pt")
    made = fingerprints.Library(read.packed, read.ids, metadata={"type": "random"})
    made.save(folder / "library.fpl")
    library = fingerprints.Library.open(folder / "library.fpl")
    results = (library, library.search(None, k=3), fingerprints.butina(read.packed, 0.35))
    torch.save(results, folder / "library.pt")


def store_samples(checkout, folder):
    (folder / "samples").mkdir()
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        if blocks := re.findall(
            r"^```python\n.*?^```\n", page.read_text(), re.DOTALL | re.MULTILINE
        ):
            (folder / "samples" / page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    folder.mkdir()
    torch.manual_seed(0)
    store_model(folder)
    store_fingerprints(folder)
    store_samples(checkout, folder)
