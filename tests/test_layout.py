"""The project layout: import direction, notebook paths and documentation links."""

import ast
import json
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import acd

ROOT = Path(__file__).parents[1]

# A layer may import from the layers listed for it, and from whatever those may import.
LOWER_LAYERS = {
    "utils": [],
    "loss": [],
    "precision": ["utils"],
    "config": ["utils"],
    "text": ["utils"],
    "runs": ["config"],
    "datasets": ["runs"],
    "tiny": ["datasets"],
    "families": ["datasets"],
    "models": ["families", "precision"],
    "attack": ["models", "loss"],
    "batch_losses": ["attack"],
    "generation": ["models", "loss"],
    "methods": ["attack", "generation", "text"],
    "trainer": ["methods", "evaluation"],
    "fidelity": ["methods"],
    "benchmark": ["datasets", "text"],
    "scoring": ["benchmark"],
    "comparison": ["benchmark"],
    "findings": ["scoring", "comparison"],
    "reports": ["scoring", "comparison"],
    "evaluation": ["generation", "scoring"],
    "experiments": ["batch_losses", "trainer", "fidelity", "tiny", "evaluation", "findings", "reports"],
    "cli": ["experiments"],
    "__init__": ["experiments"],
    "__main__": ["cli"],
}
# The notebooks whose path is not their module's path under nbs/api.
NOTEBOOK_PATHS = {
    "attack": "01_fgsm",
    "loss": "02_contrastive_loss",
    "methods.dual_update": "03_dual_update",
    "trainer.acd_trainer": "04_trainer",
    "methods.acd_plus": "05_acd_plus",
    "__init__": "api/package",
    "__main__": "api/main",
}


def list_modules():
    """The path of each exported module, by its dotted name within `acd`."""
    paths = (path for path in sorted((ROOT / "acd").rglob("*.py")) if path.stem != "_modidx")
    return {".".join(path.relative_to(ROOT / "acd").with_suffix("").parts): path for path in paths}


def get_layer(module):
    return module.partition(".")[0]


def get_allowed_layers(layer):
    return {layer}.union(*map(get_allowed_layers, LOWER_LAYERS[layer]))


def find_imported_layers(path):
    """The layers that the module at `path` imports, including lazy imports and those inside functions."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if get_layer(name) == "acd" and name != "acd.__version__":
                layer = get_layer(name.removeprefix("acd."))
                yield layer if layer in LOWER_LAYERS else "__init__"


def test_layers_import_only_from_lower_layers():
    modules = list_modules()
    assert set(map(get_layer, modules)) == set(LOWER_LAYERS)
    imports = {(module, layer) for module, path in modules.items() for layer in find_imported_layers(path)}
    assert {(module, layer) for module, layer in imports if layer not in get_allowed_layers(get_layer(module))} == set()


def test_notebooks_mirror_the_package():
    expected = {}
    for module in list_modules():
        default_path = "api/" + module.replace(".__init__", ".index").replace(".", "/")
        expected[ROOT / "nbs" / f"{NOTEBOOK_PATHS.get(module, default_path)}.ipynb"] = [module]
    notebooks = [*ROOT.glob("nbs/[0-9]*.ipynb"), *list_notebooks("nbs/api")]
    assert {path: re.findall(r"#\| default_exp ([\w.]+)", path.read_text("utf-8")) for path in notebooks} == expected


def test_scoring_branch_does_not_import_torch():
    layers = {"benchmark", "scoring", "comparison", "findings", "reports", "cli"}
    modules = [f"acd.{module}".removesuffix(".__init__") for module in list_modules() if get_layer(module) in layers]
    script = f"import sys, acd.utils.cache, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def list_notebooks(directory):
    return [path for path in (ROOT / directory).rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts]


def read_prose(page):
    text = page.read_text("utf-8")
    if page.suffix == ".md":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def test_relative_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *list_notebooks("nbs")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:\s]+)[)#]", read_prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_notebook_page_names_are_unique():
    """The site names a page after its notebook, without the number."""
    names = [notebook.parent / re.sub(r"^\d+[a-z]?_", "", notebook.stem) for notebook in list_notebooks("nbs")]
    assert {name for name in names if names.count(name) > 1} == set()


def test_exported_modules_import_every_name_that_they_use():
    subprocess.run([sys.executable, "-m", "ruff", "check", "--select", "F821", ROOT / "acd"], check=True)


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in acd.__all__ if not re.search(rf"(?m)^\| `{name}\b", reference)] == []
