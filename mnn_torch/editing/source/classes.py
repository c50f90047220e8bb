"""Module classes. Blocks that differ only in a few settings share a class, which takes those as arguments."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .names import RESERVED, identifiers
from .text import INDENT, tidy
from .variables import SIZE_NAMES

_MOST_ARGUMENTS = 6
_POSITIONAL = ("in_channels", "in_features", "channels", "out_channels", "out_features")


class Setting(NamedTuple):
    """An argument of a constructor that ``__init__`` calls."""

    layer: str
    name: str
    code: str


@dataclass(eq=False)
class Instance:
    """One module of the generated network, before it has a class."""

    name: str
    members: list[list["str | Setting | Instance"]] = field(default_factory=list)
    """The statements of ``__init__``, each in parts."""
    methods: list[str] = field(default_factory=list)
    """The lines of the other methods."""

    def children(self) -> list["Instance"]:
        return [part for parts in self.members for part in parts if isinstance(part, Instance)]


_Parts = list[str | Setting]


def definitions(root: Instance, heading: list[str], taken: set[str]) -> list[list[str]]:
    """The lines of each class, with those that it uses before it. The last is ``Net``, under ``heading``."""
    generations: dict[int, list[Instance]] = defaultdict(list)
    _sort_by_height(root, generations)
    calls: dict[Instance, _Parts] = {}
    classes, names = [], Counter[str]()
    for _, instances in sorted(generations.items()):
        members = {x: [_expanded(parts, calls) for parts in x.members] for x in instances}
        for group in _alike(members):
            name = "Net" if group == [root] else _class_name(group, names, taken)
            arguments = _argument_names([members[x] for x in group], taken)
            lines = _initializer([members[x] for x in group], arguments)
            classes.append(
                [*(heading if name == "Net" else []), *lines, *[""] * bool(lines), *group[0].methods]
            )
            classes[-1] = [f"class {name}(nn.Module):", *(INDENT + x if x else x for x in classes[-1])]
            for row, instance in enumerate(group):
                calls[instance] = _call(
                    name, [Setting(instance.name, x, codes[row]) for codes, x in arguments.items()]
                )
    return classes


def _sort_by_height(instance: Instance, generations: dict[int, list[Instance]]) -> int:
    height = 1 + max((_sort_by_height(child, generations) for child in instance.children()), default=0)
    generations[height].append(instance)
    return height


def _expanded(parts: list[str | Setting | Instance], calls: dict[Instance, _Parts]) -> _Parts:
    return [item for part in parts for item in (calls[part] if isinstance(part, Instance) else [part])]


def _settings(members: list[_Parts]) -> list[Setting]:
    return [part for parts in members for part in parts if isinstance(part, Setting)]


def _alike(members: dict[Instance, list[_Parts]]) -> list[list[Instance]]:
    """The instances that can share a class."""
    by_form = defaultdict(list)
    for instance, lines in members.items():
        form = tuple(part if isinstance(part, str) else None for parts in lines for part in parts)
        by_form[form, tuple(instance.methods)].append(instance)
    groups: list[list[Instance]] = []
    for group in by_form.values():
        by_settings = defaultdict(list)
        few = len(_columns([members[x] for x in group])) <= _MOST_ARGUMENTS
        for instance in group:
            by_settings[few or tuple(x.code for x in _settings(members[instance]))].append(instance)
        groups += by_settings.values()
    return groups


def _columns(group: list[list[_Parts]]) -> dict[tuple[str, ...], Setting]:
    """The values, by instance, of each setting that varies, with its first use. Equal columns are one."""
    found: dict[tuple[str, ...], Setting] = {}
    for column in zip(*map(_settings, group), strict=True):
        if len(set(codes := tuple(x.code for x in column))) > 1:
            found.setdefault(codes, column[0])
    return found


def _argument_names(group: list[list[_Parts]], taken: set[str]) -> dict[tuple[str, ...], str]:
    """By column. The last layer's width is the block's own, and the others are named after their layers."""
    own = {}
    for column in zip(*map(_settings, group), strict=True):
        if not column[0].name.startswith("in_") or column[0].name not in own:
            own[column[0].name] = tuple(x.code for x in column)
    columns = _columns(group)
    counts = Counter(x.name for x in columns.values())
    stems = [
        x.name
        if own[x.name] == codes or (counts[x.name] == 1 and x.name not in _POSITIONAL)
        else f"{x.layer}_{x.name.removeprefix('out_')}"
        for codes, x in columns.items()
    ]
    return dict(
        zip(
            columns,
            identifiers([((), stem) for stem in stems], RESERVED | taken - set(SIZE_NAMES)),
            strict=True,
        )
    )


def _initializer(group: list[list[_Parts]], arguments: dict[tuple[str, ...], str]) -> list[str]:
    lines = []
    for statements in zip(*group, strict=True):
        text = ""
        for parts in zip(*statements, strict=True):
            codes = tuple(part if isinstance(part, str) else part.code for part in parts)
            text += arguments.get(codes, codes[0])
        lines.append(INDENT + tidy(text))
    start = [f"def __init__({', '.join(['self', *arguments.values()])}):", INDENT + "super().__init__()"]
    return start + lines if lines else []


def _call(name: str, settings: list[Setting]) -> _Parts:
    parts: _Parts = [name, "("]
    positional = True
    for setting in settings:
        positional &= setting.name in _POSITIONAL
        parts += ["" if positional else f"{setting.name}=", setting, ", "]
    return [*parts, ")"]


def _class_name(group: list[Instance], used: Counter[str], taken: set[str]) -> str:
    """After the first instance, without its number if there are others."""
    stem = group[0].name.rstrip("0123456789_") if len(group) > 1 else group[0].name
    stem = "".join(word.capitalize() if word[:1].isalpha() else f"_{word}" for word in stem.split("_"))
    stem = "".join(c for i, c in enumerate(stem) if c != "_" or stem[i - 1].isdigit())
    name = stem
    while name in used or name in RESERVED or name in taken:
        used[stem] += 1
        name = f"{stem}V{used[stem] + 1}"
    used[name] += 0
    return name
