"""The Python examples of each page run unchanged and in order: today's pages, and those of every release."""

import ast
import re
from pathlib import Path

import pytest
import timm

from tests.support import MEAN, STD, Module, create_data_loader, create_learnable_images, normalise, train_network

ROOT = Path(__file__).parents[1]


def read_examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def list_distinct_pages():
    """Pages that have examples, except a page whose examples another one also has."""
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("tests/released/*/*.md"))]
    examples = {path: {ast.dump(ast.parse(block)) for block in read_examples(path)} for path in paths}
    pages = []
    for path in sorted(paths, key=lambda path: -len(examples[path])):
        if not any(examples[path] <= examples[page] for page in pages):
            pages.append(path)
    return [page.relative_to(ROOT).as_posix() for page in pages]


@pytest.fixture
def _use_tiny_architectures(monkeypatch, tmp_path_factory):
    """Examples name pretrained weights, which tests do not download. All pages share their fitted surrogates."""
    create_model = timm.create_model

    def create_tiny_model(name, pretrained=False, **options):
        return create_model("test_vit" if "_patch" in name else "test_resnet", **options)

    monkeypatch.setattr(timm, "create_model", create_tiny_model)
    monkeypatch.setenv("USMM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "example_surrogates"))


@pytest.mark.usefixtures("_use_tiny_architectures")
@pytest.mark.parametrize("page", list_distinct_pages())
def test_examples_run(page, request):
    x, y = create_learnable_images(32)
    names = {name: train_network(seed) for seed, name in enumerate(("model", "model_a", "model_b", "model_c"))}
    if "extending" in page:
        names["model"] = timm.create_model("test_resnet", num_classes=4)
    names |= {"__name__": "__main__", "module": Module(train_network()), "x": x[::4], "y": y[::4]}
    names |= {"train_loader": create_data_loader(x, y, batch_size=16)}
    names |= {"val_loader": create_data_loader(x[::8], y[::8])}
    names |= {"MEAN": MEAN, "STD": STD, "loader": create_data_loader(normalise(x[::16]), y[::16])}
    for block in read_examples(ROOT / page):
        if "import torchattack" in block:
            request.getfixturevalue("torchattack")
        exec(block, names)
