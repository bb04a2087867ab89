"""Making a faulty program small. It edits Python's syntax, and so serves every generator."""

import ast
import copy
import re
import time


def shrink(source, still_fails, seconds):
    """Take each smaller variant that `still_fails`, until none does or the time is up."""
    deadline, tried = time.monotonic() + seconds, {source}
    try:
        source, edits = _tidied(ast.parse(source)), (_results, _statements, _operands, _numbers)
    except (SyntaxError, ValueError):
        edits = (_lines,)
    before = None
    while source != before:
        before = source
        for edit in edits:
            skipped = 0  # variants that failed are not worth trying again in this round
            while True:
                variants = (x for k, x in enumerate(edit(source)) if k >= skipped)
                for variant in variants:
                    if time.monotonic() > deadline:
                        return source
                    if variant not in tried:
                        tried.add(variant)
                        if _size(variant) < _size(source) and still_fails(variant):
                            source = variant
                            break
                    skipped += 1
                else:
                    break
    return source


def _size(source):
    return len(re.findall(r"\w+|\S", source)), sum(map(float, re.findall(r"\b\d+", source)))


def _lines(text):
    lines = text.splitlines(keepends=True)
    for count in (len(lines) >> k for k in range(1, len(lines).bit_length())):
        for start in range(0, len(lines), count):
            yield "".join(lines[:start] + lines[start + count :])


def _names(node, context=ast.Load):
    return [x.id for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is context]


def _blocks(tree):
    for node in ast.walk(tree):
        for field in "body", "orelse":
            if node is not tree and isinstance(block := getattr(node, field, None), list):
                yield block


def _tidied(tree):
    """The source, without the local definitions and the kernel's arguments that nothing uses."""

    def is_dead(statement):
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name):
                return name not in used
        return False

    while True:
        used = set(_names(tree))
        dead = [(block, x) for block in _blocks(tree) for x in block if is_dead(x)]
        if not (dead := [(block, x) for block, x in dead if len(block) > 1]):
            break
        dead[0][0].remove(dead[0][1])
    match tree.body:
        case [ast.FunctionDef("kernel") as kernel, *_, ast.Assign(value=ast.List() as arguments)]:
            unused = {x.arg for x in kernel.args.args} - set(_names(kernel))
            kernel.args.args = [x for x in kernel.args.args if x.arg not in unused]
            arguments.elts = [x for x in arguments.elts if unused.isdisjoint(_names(x))]
            tree.body = [x for x in tree.body if unused.isdisjoint(_names(x, ast.Store))]
    return ast.unparse(tree) + "\n"


class _Editor(ast.NodeTransformer):
    def __init__(self, old, new, renamed):
        self._old, self._new, self._renamed = old, new, renamed

    def visit(self, node):
        if node is self._old:
            return self._new
        if isinstance(node, ast.Name):
            node.id = self._renamed.get(node.id, node.id)
        return self.generic_visit(node)


def _replaced(tree, old, new, **renamed):
    return _tidied(
        _Editor(*copy.deepcopy((old, new), memo := {}), renamed).visit(copy.deepcopy(tree, memo))
    )


def _results(source):
    """Return an earlier value, or fewer."""
    tree = ast.parse(source)
    for function in (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)):
        match function.body[-1]:
            case ast.Return(ast.List() as results):
                assignments = (x for x in function.body if isinstance(x, ast.Assign))
                for name in (name for x in assignments for name in _names(x, ast.Store)):
                    yield _replaced(tree, results, ast.parse(f"[{name}]", mode="eval").body)


def _statements(source):
    """Bypass an assignment, drop a statement, or keep only its body. The last go first."""
    tree = ast.parse(source)
    variables = {*_names(tree, ast.Store), *(x.arg for x in ast.walk(tree) if type(x) is ast.arg)}
    for block in _blocks(tree):
        for statement in reversed(block):
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    before = block[: block.index(statement)]
                    earlier = [name for x in before for name in _names(x, ast.Store)][:2]
                    for operand in dict.fromkeys((*_names(value), *earlier, "a")):
                        if operand in variables:
                            yield _replaced(tree, statement, None, **{name: operand})
                case ast.If(body=body) | ast.For(body=body) | ast.While(body=body):
                    yield _replaced(tree, statement, body)
            if len(block) > 1 and not isinstance(statement, ast.FunctionDef):
                yield _replaced(tree, statement, None)


def _operands(source):
    """Replace an expression with one of its parts."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("small" | "data")):
                parts = []  # without which floats would round
            case ast.Call(ast.Attribute(value), arguments):
                parts = [value, *arguments]
            case ast.Call(_, parts) | ast.BoolOp(_, parts):
                pass
            case ast.BinOp() | ast.UnaryOp() | ast.Subscript() | ast.IfExp():
                parts = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]
            case ast.List(items) if len(items) > 1:
                parts = [ast.List([item], ast.Load()) for item in items]
            case _:
                parts = []
        for part in parts:
            if not isinstance(part, ast.Slice | ast.Starred):
                yield _replaced(tree, node, part)


def _numbers(source):
    """A number becomes smaller wherever it occurs, as an extent must, or else in one place."""
    places = list(re.finditer(r"(?<![\w.])\d+(?![\w.])", source))
    for number in sorted({int(place[0]) for place in places} - {0, 1}, reverse=True):
        for smaller in dict.fromkeys((1, 2, number // 2, number - 1)):
            yield re.sub(rf"(?<![\w.]){number}(?![\w.])", str(smaller), source)
    for place in places:
        for smaller in dict.fromkeys((0, 1, int(place[0]) // 2)):
            yield f"{source[: place.start()]}{smaller}{source[place.end() :]}"
