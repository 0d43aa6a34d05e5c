"""Lists the Python package's public names, one to a line, with their signatures."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import te_mlir

# Only the package itself can call a constructor that takes one of these.
_INTERNAL_PARAMETERS = {"_index", "handle", "region_spec", "runnable"}
# They are PyTorch's names, which a module may or may not override.
_FRAMEWORK_HOOKS = {"named_buffers", "register_buffer"}


def import_public_modules():
    """Those with no underscore before any part of their name."""
    root = Path(te_mlir.__file__).parent
    paths = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
    names = sorted(".".join(path.parts).removesuffix(".__init__") for path in paths)
    return [importlib.import_module(name) for name in names if "._" not in name]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("te_mlir")


class _Spelled(str):
    """A default, without its address or its module."""

    __repr__ = str.__str__

    def __new__(cls, value):
        if isinstance(value, enum.Enum):
            return super().__new__(cls, f"{type(value).__name__}.{value.name}")
        text = getattr(value, "__name__", None) or repr(value)
        return super().__new__(cls, re.sub(r"<.* object at 0x\w+>", "...", text))


def _spell_signature(function):
    def strip(parameter):
        default = parameter.default
        default = default if default is parameter.empty else _Spelled(default)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters
    if _INTERNAL_PARAMETERS & parameters.keys():
        return ""
    return str(inspect.Signature([strip(each) for each in parameters.values()]))


def _describe_class(name, cls, public):
    bases = [base for base in cls.__mro__[1:] if id(base) in public]
    if issubclass(cls, enum.Enum):
        yield name
        yield from (f"{name}.{member}" for member in cls.__members__)
        return
    signature = _spell_signature(cls) if inspect.isfunction(cls.__init__) else ""
    yield f"{name}{signature}" + "".join(f" : {base.__name__}" for base in bases[:1])
    inherited = {owner for base in bases for owner in base.__mro__}
    members = {
        member
        for owner in cls.__mro__
        if _is_ours(owner) and owner not in inherited
        for member in (*vars(owner), *vars(owner).get("__annotations__", ()))
        if not member.startswith("_") or member == "__call__"
    } - _FRAMEWORK_HOOKS
    # A field is in the signature already, and Flax gives each module its `scope`.
    fields = {*re.findall(r"(?:\(|, )(\w+)", signature), "scope"}
    for member in sorted(members):
        value = inspect.getattr_static(cls, member, None)
        is_method = isinstance(value, staticmethod | classmethod) or (
            inspect.isfunction(value) and _is_ours(value)
        )
        if is_method:
            yield f"{name}.{member}{_spell_signature(getattr(cls, member))}"
        elif member not in fields:
            yield f"{name}.{member}"


def list_public_names():
    named = [
        (f"{module.__name__}.{name}", getattr(module, name))
        for module in import_public_modules()
        for name in sorted(module.__all__)
    ]
    first = {id(value): name for name, value in reversed(named) if callable(value)}
    lines = []
    for name, value in named:
        if first.get(id(value), name) != name:
            lines.append(f"{name} = {first[id(value)]}")
        elif inspect.isclass(value):
            lines += _describe_class(name, value, first)
        elif inspect.isfunction(value):
            lines.append(name + _spell_signature(value))
        else:
            lines.append(f"{name} = {value!r}" if isinstance(value, str) else name)
    return lines


if __name__ == "__main__":
    print("\n".join(list_public_names()))
