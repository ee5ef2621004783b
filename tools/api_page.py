"""Writes docs/api.md from the docstrings. It imports none of the source, so it needs no framework."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = [
    "jaxops",
    *(f"jaxops.{name}" for name in ("optim", "checkpoint_policies", "testing", "nnx", "eqx")),
]
_REPORTS = ("Report", "Row", "Fusion", "TiledFusion", "NearMiss")
_DIAGNOSES = ("Report", "Finding", "OwnFault", "Parameter", "Range")
_WIDTH = 110
_HEAD = """# API reference

Made from the docstrings by `make api`. `jaxops.__version__` is the installed version.
"""


def _parameters(function: Any) -> Iterator[str]:
    has_star = False
    for parameter in function.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and not has_star:
            yield "*"
        has_star |= kind in ("keyword_only", "var_positional")
        if kind.startswith("var_"):
            yield "*" * (1 + (kind == "var_keyword")) + parameter.name
        elif parameter.name not in ("self", "cls"):
            # A private default stands for an argument that was left out.
            default = "..." if str(parameter.default).startswith("_") else parameter.default
            yield parameter.name if default is None else f"{parameter.name}={default}"


def _signature(name: str, item: Any) -> str:
    if item.is_function:
        parameters = list(_parameters(item))
    elif constructor := item.members.get("__new__") or item.members.get("__init__"):
        parameters = list(_parameters(constructor))
    else:
        # A class may read a field of its private base through a property.
        owner = next(iter(item.resolved_bases), item)
        fields = (
            each for each in owner.attributes.values() if each.annotation and "property" not in each.labels
        )
        parameters = [each.name if each.value is None else f"{each.name}={each.value}" for each in fields]
    line = f"{name}({', '.join(parameters)})"
    if len(line) > _WIDTH:
        line = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), ")"])
    return f"```python\n{line}\n```"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _described(item: Any) -> Iterator[str]:
    for section in item.docstring.parse("google", warnings=False) if item.docstring else ():
        kind, value = section.kind.name, section.value
        if kind == "text":
            yield value
        elif kind in ("parameters", "attributes"):
            yield "\n".join(f"- `{entry.name}`: {_one_line(entry.description)}" for entry in value)
        elif kind == "returns":
            yield "**Returns:** " + _one_line(" ".join(entry.description for entry in value))
        elif kind == "raises":
            yield from (f"**Raises** `{entry.annotation}`: {_one_line(entry.description)}" for entry in value)
        elif kind == "admonition" and section.title == "Example":
            yield f"```python\n{value.description}\n```"
        else:
            raise ValueError(f"the docstring of {item.path} has a section that this page can't show: {kind}")


def _methods(item: Any) -> Iterator[str]:
    """With those from its own private bases, and without a framework's."""
    for name, member in sorted(item.all_members.items()):
        is_property = "property" in member.labels
        if not name.startswith("_") and (is_property or member.is_function):
            call = name if is_property else f"{name}({', '.join(_parameters(member))})"
            yield f"- `.{call}`" + (f": {_one_line(member.docstring.value)}" if member.docstring else "")


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}"
    yield f"```python\n{name} = {item.value}\n```" if item.is_attribute else _signature(name, item)
    yield from _described(item)
    if item.is_class and (methods := list(_methods(item))):
        yield "Methods and properties:\n\n" + "\n".join(methods)


def _public(module: Any) -> dict[str, Any]:
    own = (name for name, item in module.members.items() if not item.is_alias and not name.startswith("_"))
    items = {name: module[name] for name in sorted(map(str, module.exports or own), key=str.lower)}
    # A function hides a module of its own name.
    items = {name: item.members.get(name, item) if item.is_module else item for name, item in items.items()}
    return {name: item for name, item in items.items() if not item.is_module}


def page() -> str:
    package: Any = griffe.load("jaxops", search_paths=[ROOT], allow_inspection=False)
    modules = {name: package.modules_collection[name] for name in MODULES}
    sections = {name: _public(module) for name, module in modules.items()}
    sections["jaxops.explain"] = {name: package["explain"][name] for name in _REPORTS}
    sections["jaxops.diagnose"] = {name: package["diagnose"][name] for name in _DIAGNOSES}
    blocks = [_HEAD.rstrip()]
    for module, items in sections.items():
        links = (f"[`{name}`](#{(module + name).replace('.', '').lower()})" for name in items)
        blocks.append(f"**{module}**: " + ", ".join(links))
    for module, items in sections.items():
        blocks.append(f"## {module}")
        blocks += (block for name, item in items.items() for block in _entry(f"{module}.{name}", item))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
