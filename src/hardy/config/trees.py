"""Between plain containers and OmegaConf's, quickly. OmegaConf's private names are used here.

It takes over 50 microseconds to add a value, which is many seconds for a list of 100,000 files. So plain values
are put into its containers and taken out directly. Everything else goes through its own methods.
"""

from typing import Any

from omegaconf import AnyNode, DictConfig, ListConfig, OmegaConf
from omegaconf.base import Metadata


def _is_plain(value: Any) -> bool:
    """Whether OmegaConf keeps it and gives it back as it is."""
    if type(value) is str:
        return "${" not in value and "???" not in value
    return value is None or type(value) in (int, float, bool)


def create(values: dict[Any, Any], *, allow_objects: bool = False) -> DictConfig:
    """As `OmegaConf.create`."""
    tree = OmegaConf.create({}, flags={"allow_objects": True} if allow_objects else None)
    _fill(tree, values)
    return tree


def _fill(container: Any, values: Any) -> None:
    content, is_list = vars(container)["_content"], isinstance(values, list)
    for key, value in enumerate(values) if is_list else values.items():
        if _is_plain(value) and is_list:
            content.append(_leaf(container, key, value))
        # A key such as "1" may clash with 1, which OmegaConf checks.
        elif _is_plain(value) and type(key) is str and not key.lstrip("-").isdecimal():
            content[key] = _leaf(container, key, value)
        else:
            is_nested = type(value) in (dict, list)
            added = type(value)() if is_nested else value
            if is_list:
                container.append(added)
            else:
                container[key] = added
            if is_nested:
                _fill(container._get_node(key), value)


def _leaf(parent: Any, key: Any, value: Any) -> AnyNode:
    node = AnyNode.__new__(AnyNode)
    metadata = Metadata(ref_type=Any, object_type=None, optional=True, key=key)
    node._metadata, node._parent, node._flags_cache, node._val = metadata, parent, None, value
    return node


def unresolved(node: Any) -> Any:
    """As `OmegaConf.to_container`."""
    content = vars(node)["_content"]
    if type(node) is ListConfig and type(content) is list and all(map(_is_simple, content)):
        return [_value_of(item) for item in content]
    if type(node) is DictConfig and type(content) is dict and all(map(_is_simple, content.values())):
        return {key: _value_of(item) for key, item in content.items()}
    return OmegaConf.to_container(node)


def _is_simple(node: Any) -> bool:
    if type(node) is AnyNode:  # 2.4 marks an escaped `???` with a subclass of str.
        return type(node._val) is str or not isinstance(node._val, str)
    return type(node) in (DictConfig, ListConfig)


def _value_of(node: Any) -> Any:
    return node._val if type(node) is AnyNode else unresolved(node)


def resolved(node: Any) -> Any:
    """Plain containers. An interpolation that cannot be resolved stays as written."""
    if not isinstance(node, DictConfig | ListConfig):
        return node
    values = unresolved(node)
    values = values if isinstance(values, dict) else list(values)
    for key in values if isinstance(values, dict) else range(len(values)):
        try:
            if not _is_plain(values[key]):
                values[key] = resolved(node[key])
        except Exception:  # A resolver is the user's code, and can raise anything.
            continue
    return values
