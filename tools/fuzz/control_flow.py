"""Random control flow on three integers, which means the same in a tile kernel as in Python."""

from fuzz.writer import Writer

KERNEL = """
def kernel(out):
    ct.store(out, (ct.bid(0), 0), ct.astile(((*function(ct.bid(0)), 0),), dtype=ct.int32))
grid = (8,)
arguments = [np.zeros((8, 3), np.int32)]
expected = [np.int32([function(n) for n in range(8)])]
"""


def _number(w):
    x, y = w.pick("abcn"), w.pick("abcn123")
    return w.pick((x, y, f"({x} + {y}) % 11", f"({x} * {y} - 5) // 3 % 7", f"min({x}, {y})"))


def _condition(w):
    simple = f"{_number(w)} {w.pick(('<', '>=', '==', '!='))} {_number(w)}"
    return w.pick((simple, simple, f"{simple} or not {_number(w)}", f"{_number(w)} and {simple}"))


def _statements(w, in_loop):
    """Each `while` counts its trips, and so ends."""
    for _ in range(w.between(1, 3)):
        simple, compound = ("set", "set", "swap"), ("set", "if", "if", "for", "while")
        match w.pick(simple if w.depth > 2 or len(w.lines) > 12 else compound):
            case "set":
                w.line(f"{w.pick('abc')} = {_number(w)} if {_condition(w)} else {_number(w)}")
            case "swap":
                w.line(f"a, (b, c) = {_number(w)}, (c, {w.pick('a4')})")
            case "if":
                test = w.pick((_condition(w), _condition(w), "True"))
                for head in (f"if {test}:", "else:")[: w.between(1, 2)]:
                    with w.nested(head):
                        _statements(w, in_loop)
            case "for":
                bounds = w.pick(("3", f"{_number(w)} % 4", f"{_number(w)} % 3, 5, 2"))
                with w.nested(f"for {w.pick('c_')} in range({bounds}):"):
                    _statements(w, True)
            case "while":
                trips = w.assign("0", "trips")
                with w.nested(f"while {w.pick((_condition(w), 'True'))}:"):
                    w.line(f"{trips} += 1")
                    with w.nested(f"if {trips} > 3:"):
                        w.line("break")
                    _statements(w, True)
    if w.depth and w.chance(1 / 3):
        w.line(w.pick(("return c, b, 0", *("break", "continue") * 2 * in_loop)))


def random_control_flow(seed):
    w = Writer(seed)
    w.line("a, b, c = n, 1, n % 3")
    _statements(w, False)
    w.line("return a, b, c")
    return w.function("function(n)") + KERNEL
