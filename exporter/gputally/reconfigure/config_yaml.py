"""Reading the YAML in a component's ConfigMap, with its numbers and booleans."""

from typing import Any

import yaml

from gputally.files import MAX_VALUES


def load(text: str) -> Any:
    """As yaml.safe_load, but a text whose aliases expand beyond reason is a YAMLError."""
    loader = yaml.SafeLoader(text)
    try:
        if (root := loader.get_single_node()) is None:
            return None
        if _expanded_size(root, {}) > MAX_VALUES:
            raise yaml.YAMLError(f"it expands to over {MAX_VALUES} values")
        return loader.construct_document(root)
    except (RecursionError, ValueError) as error:
        raise yaml.YAMLError(str(error)) from error


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in sizes:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if is_mapping else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[node]
