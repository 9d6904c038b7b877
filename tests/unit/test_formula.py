import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.design.transforms import TRANSFORMS
from hatmatrix.formula.terms import format_term_label, parse_formula
from tests.support import D, assert_close


def list_term_labels(text):
    return [format_term_label(term) for term in parse_formula(text).terms]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("y ~ a * b - a", ["b", "a:b"]),
        ("y ~ b:a + a", ["a", "b:a"]),
        ("y ~ (a + b) / c", ["a", "b", "a:b:c"]),
        ("y ~ a + b %in% a", ["a", "a:b"]),
        ("y ~ (a + b) ** 2 + a:a", ["a", "b", "a:b"]),
        ("体重 ～ （a ＋ `身高（cm）`）：c", ["a:c", "身高（cm）:c"]),
        ("y ~ log( x ) + log(x)", ["log( x )"]),
        ("身高 ~ `my x` + Sepal.Length +\n 体重", ["my x", "Sepal.Length", "体重"]),
    ],
)
def test_terms(text, terms):
    assert list_term_labels(text) == terms


@pytest.mark.parametrize(
    ("text", "intercept"),
    [("y ~ x", True), ("y ~ x - 1", False), ("y ~ 0 + x + 1", True), ("y ~ x - 0", True)],
)
def test_intercept(text, intercept):
    assert parse_formula(text).intercept is intercept


def test_python_aliases_match_r_syntax():
    python = hm.ols("y ~ poly(x, 2, raw=True) + I(x**3) + C(g, levels=['b', 'a'])", D)
    r = hm.ols("y ~ poly(x, 2, raw=TRUE) + I(x^3) + factor(g, levels=c('b', 'a'))", D)
    assert np.array_equal(python.coef, r.coef)


def test_column_names():
    assert hm.ols("y ~ x * g", D).design.names == ["Intercept", "x", "g[b]", "x:g[b]"]


@pytest.mark.parametrize(
    ("text", "position"),
    [("y ~ x + * g", 9), ("y ~ (x + g", 11), ("y ~ x g", 7), ("y ~ x $ g", 7), ("y ~", 4)],
)
def test_a_syntax_error_points_at_its_position(text, position):
    with pytest.raises(hm.HatmatrixError, match=f"position {position}:") as error:
        hm.ols(text, D)
    assert str(error.value).splitlines()[2].index("^") == position + 1


@pytest.mark.parametrize(
    "term", ["open('made', 'w')", "__import__('os').mkdir('made')", "I(eval('1') + x)", "x.sum()"]
)
def test_code_is_never_run(term, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hm.HatmatrixError):
        hm.ols(f"y ~ {term}", D)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y = x", "position 3"),
        ("y + x", "needs a '~'"),
        ("~ x", "needs a response"),
        ("y ~ y + x", "both sides"),
        ("y ~ 2 * x", r"inside I\(\)"),
        ("y ~ x^0.5", r"I\(x\^0.5\)"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ X", "Did you mean 'x'"),
        ("y ~ x - G", "Did you mean 'g'"),
        ("y ~ poly(x, 2, rwa=TRUE)", "Did you mean 'raw'"),
        ("y ~ poly(x, 8)", "distinct values"),
        ("y ~ sqrt(x, y)", "arguments"),
        ("y ~ log(g)", "'g' must be numbers, but holds 'a' in row 0"),
        ("y ~ relevel(g, 'z')", "no level 'z'"),
        ("y ~ factor(g, levels=c('a'))", "leave out 'b' in row 3"),
        ("y ~ 0", "nothing to fit"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "limit"),
        ("y ~ " + "*".join(f"x{i}" for i in range(40)), "limit"),
        ("y ~ " + "x + " * 300_000, "limit"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(text, D)


def test_long_formula_does_not_exceed_the_depth_limit():
    assert len(list_term_labels("y ~ " + " + ".join(f"x{i}" for i in range(5000)))) == 5000


def test_custom_transform_can_be_registered(monkeypatch):
    def rescale(values, of=1.0):
        return lambda x: of * x / values.range[1]

    monkeypatch.setitem(TRANSFORMS, "rescale", rescale)
    fit = hm.ols("y ~ rescale(x, of=100)", D)
    assert_close(fit.coef[1], 107 / 84 * 8 / 100)
    assert_close(fit.predict({"x": [16]}), hm.ols("y ~ x", D).predict({"x": [16]}))


def test_random_formulas_give_a_fit_or_hatmatrix_error():
    random = np.random.default_rng(0)
    leaves = [
        *"xxxgy.012",
        "2.5",
        "'a'",
        "TRUE",
        "NULL",
        "1e999",
        "c(1, 2)",
        "pi",
        "`",
        "1:3",
        "c()",
    ]
    functions = ["I", "log", "poly", "scale", "factor", "relevel", "offset", "ifelse", "mean"]
    functions += ["quantile", "round", "c", "seq", "is.na", "bs", "ns", "cut", "tp", "", "-", "!"]
    functions += ["C", "ordered", "interaction", "as.numeric", "as.character", "pmin", "as.Date"]
    functions += ["as.POSIXct", "difftime", "xor", "Treatment", "contr.sum"]
    leaves += [*"tdo", "NA", "sum", "'2021-03-04'", "12345678901234567"]
    data = D | {"t": D["x"].astype("M8[s]"), "d": D["x"].astype("M8[D]"), "o": D["x"] > 3}
    operators = [*"+-*/:^<&|~=,", "%in%", "==", "%%"]

    def generate_expression(depth):
        choice = random.integers(5 if depth else 1)
        if choice < 2:
            return random.choice(leaves)
        if choice == 2:
            return (
                generate_expression(depth - 1)
                + random.choice(operators)
                + generate_expression(depth - 1)
            )
        names = ["", "", "", "", "df=", "raw=", "levels=", "knots=", "ref=", "labels=", "base="]
        rest = [
            random.choice(names) + generate_expression(depth - 1) for _ in range(random.integers(3))
        ]
        return f"{random.choice(functions)}({', '.join([generate_expression(depth - 1), *rest])})"

    fit_count = 0
    for _ in range(3000):
        try:
            response = "y" if random.random() < 0.9 else generate_expression(2)
            fit_count += hm.ols(f"{response} ~ {generate_expression(3)}", data).n == 8
        except hm.HatmatrixError:
            continue
    assert fit_count > 100


def test_terms_that_expand_beyond_memory_are_refused():
    x = np.linspace(0, 1, 20_000)
    with pytest.raises(hm.HatmatrixError, match="limit"):
        hm.ols("y ~ poly(x, 20):poly(z, 20):bs(x, df=100)", {"x": x, "z": x**2, "y": x})
