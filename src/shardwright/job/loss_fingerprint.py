"""The fingerprint of a loss function: its code, and the constants and helpers that it reads.

Only the statements that can affect the return value count, so logging and checks may change.
Comments, formatting, line numbers, local names and the Python version make no difference.
"""

import ast
import collections
import dis
import functools
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright import files

_MISSING = object()
_DEVICE_PATTERN = re.compile(r"(cpu|cuda)(:\d+)?")
_LIBRARY_PATHS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"), "<frozen")
_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_params", "type_comment", "ctx")
_Visited = set[tuple[int, ...]]  # the ids of each function and of its bound arguments
_FunctionNode = ast.FunctionDef | ast.Lambda


def fingerprint_function(function: Any) -> dict[str, str]:
    """Return digests by component. The name of each says what has changed if it differs."""
    return dict(_describe_value("the loss function", function, set()))


def _describe_value(name: str, value: Any, visited: _Visited) -> Iterator[tuple[str, str]]:
    if _is_constant(value):
        yield name, files.compute_digest(repr(value))
    elif callable(value):
        yield from _describe_callable(name, value, visited)


def _is_constant(value: Any) -> bool:
    if isinstance(value, str):  # devices and paths change with the host
        return not _DEVICE_PATTERN.fullmatch(value) and "/" not in value
    if type(value) in (tuple, list):
        return len(value) > 0 and all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float)


def _describe_callable(name: str, function: Any, visited: _Visited) -> Iterator[tuple[str, str]]:
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        positional = [*function.args, *positional]
        keywords = function.keywords | keywords
        function = function.func
    function = inspect.unwrap(function)
    if isinstance(function, type):
        return
    instance = None
    if isinstance(function, types.MethodType):
        instance, function = function.__self__, function.__func__
    elif not inspect.isroutine(function):
        instance = function
        function = getattr(type(instance), "forward", type(instance).__call__)
    if not isinstance(function, types.FunctionType) or _is_library_code(function.__code__):
        # A library's code changes with its version, so only the name and the options count.
        yield name, getattr(function if instance is None else type(instance), "__name__", "")
        options = {key: getattr(instance, key, _MISSING) for key in _get_option_names(instance)}
        for key, value in (options | keywords).items():
            yield from _describe_value(f"{key} in {name}", value, visited)
        return
    positional = positional if instance is None else [instance, *positional]
    call = tuple(map(id, [function, *positional, *keywords.values()]))
    if call not in visited:
        visited.add(call)
        yield from _describe_function(name, function, positional, keywords, visited)


def _get_option_names(instance: Any) -> list[str]:
    """Return the options of a PyTorch loss module, such as `reduction` and `label_smoothing`."""
    return list(getattr(instance, "__constants__", ()))


def _is_library_code(code: types.CodeType) -> bool:
    return any(path in code.co_filename for path in _LIBRARY_PATHS)


def _describe_function(
    name: str,
    function: types.FunctionType,
    positional: list[Any],
    keywords: dict[str, Any],
    visited: _Visited,
) -> Iterator[tuple[str, str]]:
    code = function.__code__
    if (node := _parse_function(code)) is None:  # typed into stdin, or made by exec
        yield f"{name} (bytecode of {sys.implementation.cache_tag})", _hash_bytecode(code)
        return
    if isinstance(node, ast.FunctionDef):
        node.body = _slice_body(node.body)
    parameters = inspect.signature(function).parameters
    arguments = {
        key: parameter.default
        for key, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    arguments |= dict(zip(parameters, positional, strict=False)) | keywords
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    local_names = {*code.co_varnames, *code.co_cellvars}
    namespace = collections.ChainMap(
        arguments,
        dict.fromkeys(local_names, _MISSING),
        {key: _read_cell(cell) for key, cell in cells.items()},
        function.__globals__,
    )
    node.args.defaults, node.args.kw_defaults = [], []  # their values are in `arguments`
    mutated_paths = _find_assigned_paths(node)
    local_names |= {child.arg for child in ast.walk(node) if isinstance(child, ast.arg)}
    local_names |= {path for path in mutated_paths if path.isidentifier()}
    yield name, files.compute_digest(_serialize_node(node, local_names, {}))
    for child in ast.walk(node):
        if isinstance(child, ast.Name | ast.Attribute | ast.Subscript):
            path = ast.unparse(child)
            if (
                path not in mutated_paths
                and (value := _resolve_expression(child, namespace)) is not _MISSING
            ):
                yield from _describe_value(f"{path} in {name}", value, visited)


def _read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _parse_function(code: types.CodeType) -> _FunctionNode | None:
    """Return the innermost function in the source that contains all of `code`'s instructions."""
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    candidates = [
        node
        for node in ast.walk(tree)
        if isinstance(node, _FunctionNode)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
        == code.co_firstlineno
    ]
    for node in reversed(candidates):  # one line may have several lambdas
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        if len(candidates) == 1 or all(first <= start <= last for start in starts):
            return node
    return None


def _slice_body(body: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that can affect what the function returns."""
    relevant_names: set[str] = set()
    while True:
        sliced = _filter_relevant_statements(body, relevant_names)
        names = {
            node.id
            for statement in sliced
            for node in ast.walk(statement)
            if isinstance(node, ast.Name)
        }
        if names <= relevant_names:
            return sliced
        relevant_names |= names


def _filter_relevant_statements(body: list[Any], relevant_names: set[str]) -> list[Any]:
    kept = []
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            is_relevant = statement.name in relevant_names
        elif isinstance(statement, ast.If | ast.For | ast.While | ast.With):
            statement = type(statement)(**dict(ast.iter_fields(statement)))
            blocks = [field for field in ("body", "orelse") if hasattr(statement, field)]
            for field in blocks:
                setattr(
                    statement,
                    field,
                    _filter_relevant_statements(getattr(statement, field), relevant_names),
                )
            is_relevant = any(getattr(statement, field) for field in blocks)
        else:
            is_relevant = any(_has_effect(node, relevant_names) for node in ast.walk(statement))
        if is_relevant:
            kept.append(statement)
    return kept


def _has_effect(node: ast.AST, relevant_names: set[str]) -> bool:
    """Return whether `node` is a jump, or assigns to or mutates one of `relevant_names`."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue):
        return True
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return _get_root_name(node) in relevant_names
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _get_root_name(node.value) in relevant_names
    return False


def _get_root_name(node: Any) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _find_assigned_paths(function: ast.AST) -> set[str]:
    """Return assignment targets, such as `self.step`. Their values are state, and not options."""
    nodes = ast.walk(function)
    return {
        ast.unparse(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)
    }


def _resolve_expression(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    """Look up an expression such as `options.weights["kl"]`, without running a property."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, _MISSING)
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return _MISSING
    if (parent := _resolve_expression(node.value, namespace)) is _MISSING:
        return _MISSING
    if isinstance(node, ast.Subscript):
        is_lookup = isinstance(parent, dict) and isinstance(node.slice, ast.Constant)
        return parent.get(ast.literal_eval(node.slice), _MISSING) if is_lookup else _MISSING
    if isinstance(parent, types.ModuleType) and _is_library_module(parent):
        return _MISSING
    submodules = inspect.getattr_static(parent, "_modules", {})
    value = inspect.getattr_static(parent, node.attr, submodules.get(node.attr, _MISSING))
    is_bound = isinstance(value, types.FunctionType | types.MemberDescriptorType)
    return getattr(parent, node.attr, _MISSING) if is_bound else value


def _is_library_module(module: types.ModuleType) -> bool:
    filename = getattr(module, "__file__", None)
    return filename is None or any(path in filename for path in _LIBRARY_PATHS)


def _serialize_node(node: Any, local_names: set[str], aliases: dict[str, int]) -> Any:
    """Like `ast.dump`, whose output differs between Python versions. Locals are numbered."""
    if isinstance(node, list):
        return [_serialize_node(child, local_names, aliases) for child in node]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        return aliases.setdefault(name, len(aliases)) if name in local_names else name
    if not isinstance(node, ast.AST):
        return node
    ignored = (*_IGNORED_FIELDS, "name") if isinstance(node, ast.FunctionDef) else _IGNORED_FIELDS
    fields = [(key, value) for key, value in ast.iter_fields(node) if value and key not in ignored]
    return [
        type(node).__name__,
        *([key, _serialize_node(value, local_names, aliases)] for key, value in fields),
    ]


def _hash_bytecode(code: types.CodeType) -> str:
    def describe_argument(value: Any) -> str:
        if isinstance(value, types.CodeType):
            return _hash_bytecode(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    jumps = {*dis.hasjrel, *dis.hasjabs}  # their targets move with the NOPs that mark lines
    return files.compute_digest(
        [
            (
                instruction.opname,
                "" if instruction.opcode in jumps else describe_argument(instruction.argval),
            )
            for instruction in dis.get_instructions(code)
            if instruction.opname not in ("NOP", "EXTENDED_ARG")
        ]
    )
