"""Functions that are drawn at random from a grammar mean what they mean in Python, on every path."""

import math
import random
import re

import numpy as np
import pytest
import scipy

import sde_sim as ss

RNG = np.random.default_rng(0)
CONSTANTS = {
    "np": np,
    "math": math,
    "DENSE": RNG.normal(size=(4, 4)) / 2,
    "BANDED": np.eye(16, 4) - 2 * np.eye(16, 4, k=-1),
    "SPARSE": scipy.sparse.csr_array([[0, 1.5, 0, 0], [0, 0, 0, 0], [1, -1, 2, 0.5], [0, 0, 0, -1]]),
    "TABLE": RNG.normal(size=4),
    "KNOTS": np.array([-1.3, -0.1, 0.35, 2.2]),
    "WHOLE": np.array([2, -1, 0, 3]),
    "SMALL": np.array([1, 100, -128, 7], np.int8),
}
# Each capital in angle brackets is a kind of expression: a vector of four floats (V), a matrix (M), a number (S), a
# whole number (I), a vector of them (J), a truth value (B), a mask (K), a name of a vector (N) or a statement (X).
LEAVES = {
    "V": "x; x; u; v; w; TABLE; np.ones(4); np.arange(4.0)",
    "M": "m; m; DENSE[:2, 2:]; x.reshape(2, 2)",
    "S": "x[0]; x[1]; u[2]; v[-1]; s; s; t; (t + 0.75); 0.3; -1.7; 2; m[1, 0]",
    "I": "0; 1; -1; 2; k; k; WHOLE[1]",
    "J": "WHOLE; np.arange(4); SMALL",
    "B": "(x[0] > 4); (x[0] > 4); (x[1] < 0.1); (t < 1); (t > 1); True",
    "K": "(x > 0.2); (x > 4); (TABLE > 0)",
    "N": "x; u; v; w",
}
RULES = {
    "V": """(<V> + <V>); (<V> - <S>); (<S> * <V>); (<V> * <V>); (<V> / (2 + abs(<V>))); (-<V>); (+<V>); (<V> ** 2);
        (abs(<V>) ** 1.3); np.sin(<V>); np.tanh(<V>); np.exp(-abs(<V>)); np.log1p(abs(<V>)); np.sign(<V>); (<V> * <K>);
        (<V> + <J>); (<J> / 2); np.where(<K>, <V>, <S>); np.maximum(<V>, <S>); np.clip(<V>, -0.7, None); <V>[::-1];
        np.roll(<V>, 1); <V>[[2, 2, 0, 1]]; <V>[:]; <V>.copy(); np.asarray(<V>); np.array(<V>); <M>.ravel();
        <M>.reshape(-1); np.array([<S>, <S>, 0.5, <I>]); np.concatenate([<V>[2:], <V>[:2]]); np.cumsum(<V>);
        (DENSE @ <V>); (<V> @ DENSE); (BANDED @ <V>)[1:5]; (SPARSE @ <V>); TABLE[<J> % 4]; DENSE[<I> % 4];
        np.interp(<V>, KNOTS, TABLE); (<V> if <B> else <V>); np.diff(<V>, prepend=0.5); np.full(4, 1.0 * <S>);
        np.nan_to_num(np.sqrt(<V>)); np.pad(<V>[1:3], 1); <K>.astype(float); <V>.astype(float, copy=False)""",
    "M": """<V>.reshape(2, 2); <M>.T; (<M> * <S>); (<M> + <M>); (<M> @ <M>); np.outer(<V>[:2], <V>[2:]); <M>[::-1];
        (<M> - <V>[:2, None]); np.diag(<V>[:2]); np.cos(<M>); np.array(<M>); np.zeros_like(<M>)""",
    "S": """(<S> + <S>); (<S> * <S>); (<S> - <I>); (<S> / (1 + abs(<S>))); (<B> * <S>); <V>.sum(); np.mean(<V>);
        <V>.max(); np.min(<V>); (<V> @ <V>); np.linalg.norm(<V>); <V>[<I> % 4]; TABLE[<I> % 4]; math.sin(<S>);
        math.sqrt(abs(<S>)); math.atan2(<S>, 1.5); math.exp(-abs(<S>)); float(<S>); max(<S>, <S>); min(<S>, <S>, 0.4);
        sum(<V>); max(<V>); (<S> if <B> else <S>); np.mean(<K>); np.trace(<M>); <M>.sum(0)[1]; (2.0 ** (<I> % 3));
        <V>[<K>].sum(); np.where(<B>, <S>, <S>); (<B> and <S>); (<S> ** 3); <V>.tolist()[1]; np.std(<V>)""",
    "I": """(<I> + <I>); (<I> * <I>); (<I> // 2); (<I> % 3); (-<I>); int(<S> + 0.123); math.floor(<S> + 0.123);
        round(<S> + 0.123); int(<B>); np.sum(<K>); (1 * (<B> + <B>)); (<B> + 1); max(<I>, <I>); <J>[2]; <J>.sum();
        np.searchsorted(KNOTS, <S>); sum(<K>); (1 * ~<B>); abs(<I>); np.argmax(x); WHOLE[<I> % 4]""",
    "J": """(<J> + <I>); (<J> * <J>); (<J> // 2); (<J> % 3); <K>.astype(int); (<V> + 0.123).astype(int); np.cumsum(<K>);
        (2 * <K>); np.where(<K>, <J>, <I>); np.roll(<J>, 1); np.maximum(<J>, 0); np.sign(<J>); abs(<J>)""",
    "B": """(<S> > <S> + 0.0123); (<I> == <I>); (<I> < <I>); (<B> and <B>); (<B> or <B>); (not <B>); (<B> & <B>);
        (<B> ^ <B>); <K>.any(); all(<K>); <K>[1]; bool(<I>); (-0.41 < <S> < 0.61)""",
    "K": "(<V> > <S> + 0.0123); (<J> != <I>); (~<K>); (<K> & <K>); (<K> | <B>); (<K> + <K>); (<K> * <K>); <K>[::-1]",
    "X": """<N> = <V>; u = <V>; v = <N>; w = <N>[::-1]; m = <M>; m = <N>.reshape(2, 2); s = <S>; s += <S>; k = <I>;
        <N> += <V>; <N> *= <S>; <N>[1] = <S>; <N>[2] -= <S>; <N>[1:] = <V>[:3]; <N>[<K>] = <S>; <N>[x > 0.2] *= <S>;
        <N>[[0, 0, 3]] += <S>; m[0] = <V>[:2]; m *= <S>; np.negative(<V>, out=<N>); <N>[0], <N>[1] = <S>, <S>""",
}


def expanded(kind, depth, rng):
    choices = RULES[kind] if kind in RULES and (kind not in LEAVES or rng.random() < depth / 2.5) else LEAVES[kind]
    return re.sub("<([A-Z])>", lambda match: expanded(match[1], depth - 1, rng), rng.choice(choices.split(";")).strip())


def random_source(seed):
    rng = random.Random(seed)
    lines = ["u, v, w, m, s, k = np.zeros(4), -x, x[::-1], np.eye(2), x[3], int(x[2] > 0)"]
    for _ in range(rng.randint(2, 6)):
        if rng.random() < 0.35:
            lines += [f"if {expanded('B', 1, rng)}:", "    " + expanded("X", 3, rng)]
        else:
            lines.append(expanded("X", 3, rng))
    lines.append(f"return np.hstack([{expanded('V', 3, rng)}, x + u, v - w, m.ravel(), s, k])")
    # A name is given an array of the function's own, so that Python does not change the constants in place.
    text = "def function(t, x):\n    " + "\n    ".join(lines)
    return re.sub(r"(?m)^( +[xuvwm] = )(.*(TABLE|DENSE).*)$", r"\1(\2) * 1.0", text)


def tier_of(seed, simulated, in_python):
    """Return how the function was run, after checking its values. One path in 1,000 has x[0] > 4."""
    source = random_source(seed)
    exec(source, scope := CONSTANTS | {"__name__": "user"})
    points = np.random.default_rng(seed).uniform(-2, 2, size=(17, 4))
    points[-1, 0] = 4.5
    rows = np.arange(1000) % 16
    rows[700] = 16
    try:
        expected = in_python(scope["function"], points)[rows]
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return "no function"
    if not (abs(expected) < 1e100).all():
        with pytest.raises((ss.InputError, ss.DivergenceError)):
            simulated(scope["function"], points[rows])
        return "no function"
    run, values = simulated(scope["function"], points[rows])
    np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-10, err_msg=source)
    return run.why_not_compiled or run.backend


def test_random_functions_mean_what_they_mean_in_python(simulated, in_python):
    tiers = [tier_of(seed, simulated, in_python) for seed in range(60)]
    assert tiers.count("numba") > 0.8 * len(tiers)
