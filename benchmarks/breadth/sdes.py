"""Other people's SDEs, written as people write them.

Among them are test problems from SciML's problem library and from torchsde's tests.
A function of `xp` returns a drift and a diffusion that use that library, which is NumPy or jax.numpy.
"""

import math
from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline

import sde_sim as ss

from .peers import Chain, Functions, diffrax_euler, jax_scan, njit, numba_loop, numpy_loop, torchsde_euler
from .workload import Contest, Peer, Workload, simulation

Equation = Callable[[ModuleType], Functions]


def euler(
    chain: Chain,
    equation: Equation,
    *,
    change: Callable | None = None,
    vectorised: Equation | None = None,
    our_drift: Callable | None = None,
    constant_noise: ArrayLike | None = None,
) -> Contest:
    """The equation is for one point. The array loops use it on (d, paths) too, unless they have a `vectorised` one.

    `change` is the Numba loop's step, where one can be written without BLAS.
    """
    drift, diffusion = equation(np)
    noise = diffusion if constant_noise is None else constant_noise
    process = ss.Diffusion(our_drift or drift, noise, dim=chain.size, noises=chain.noises)
    for_arrays = vectorised or equation

    def peers() -> dict[str, Peer]:
        return {
            "numpy": numpy_loop(chain, *for_arrays(np)),
            "diffrax": diffrax_euler(chain, *equation(jnp)),
            "jax scan": jax_scan(chain, *for_arrays(jnp)),
        } | ({"numba": numba_loop(chain, change)} if change else {})

    return Contest(simulation(process, x0=chain.start, dt=chain.dt, steps=chain.steps, paths=chain.paths), peers)


def elementwise(equation: Equation, x0: ArrayLike, dt: float, steps: int, paths: int) -> Contest:
    drift, diffusion = map(njit, equation(np))

    def change(t, x, dw, dt, out):
        for i in range(len(x)):
            out[i] = drift(t, x[i]) * dt + diffusion(t, x[i]) * dw[i]

    return euler(Chain(x0, dt, steps, paths), equation, change=change)


def linear(xp: ModuleType) -> Functions:
    return lambda t, x: 1.01 * x, lambda t, x: 0.87 * x


def asset_prices(xp: ModuleType) -> Functions:
    return lambda t, x: 1.5 * x, lambda t, x: 0.01 * x


def wave(xp: ModuleType) -> Functions:
    return lambda t, x: -0.01 * xp.sin(x) * xp.cos(x) ** 3, lambda t, x: 0.1 * xp.cos(x) ** 2


def additive(xp: ModuleType) -> Functions:
    return lambda t, x: 0.05 / xp.sqrt(1 + t) - x / (2 * (1 + t)), lambda t, x: 0.005 / xp.sqrt(1 + t)


def stiff_quadratic(xp: ModuleType) -> Functions:
    return lambda t, x: -(1 + x) * (1 - x**2), lambda t, x: 1 - x**2


def powers(xp: ModuleType) -> Functions:
    return lambda t, x: x ** (1 / 3) / 3 + 6 * x ** (2 / 3), lambda t, x: x ** (2 / 3)


def cox_ingersoll_ross(xp: ModuleType) -> Functions:
    return lambda t, x: 2 * (0.04 - xp.maximum(x, 0)), lambda t, x: 0.5 * xp.sqrt(xp.maximum(x, 0))


def lorenz() -> Contest:
    def equation(xp):
        def drift(t, x):
            return xp.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 2.66 * x[2]])

        return drift, lambda t, x: 3.0

    def change(t, x, dw, dt, out):
        out[0] = 10 * (x[1] - x[0]) * dt + 3 * dw[0]
        out[1] = (x[0] * (28 - x[2]) - x[1]) * dt + 3 * dw[1]
        out[2] = (x[0] * x[1] - 2.66 * x[2]) * dt + 3 * dw[2]

    return euler(Chain([1, 1, 1], 1e-3, steps=2000, paths=2000), equation, change=change, constant_noise=3.0)


def lotka_volterra() -> Contest:
    def equation(xp):
        return lambda t, x: xp.array([1.5 * x[0] - x[0] * x[1], x[0] * x[1] - 3 * x[1]]), lambda t, x: 0.1 * x

    def change(t, x, dw, dt, out):
        out[0] = (1.5 * x[0] - x[0] * x[1]) * dt + 0.1 * x[0] * dw[0]
        out[1] = (x[0] * x[1] - 3 * x[1]) * dt + 0.1 * x[1] * dw[1]

    return euler(Chain([1, 1], 5e-3, steps=2000, paths=2000), equation, change=change)


def heat(size: int) -> Contest:
    laplacian = (np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size)) * size**2
    return euler(
        Chain(np.ones(size), 4e-5, steps=100, paths=100, noises=1),
        lambda xp: (lambda t, x: xp.asarray(laplacian) @ x, lambda t, x: x[:, None]),
        vectorised=lambda xp: (lambda t, x: laplacian @ x, lambda t, x, dw: x * dw),
    )


def brusselator() -> Contest:
    def equation(xp):
        def root(rate):
            return 0.15 * xp.sqrt(xp.abs(rate))

        def drift(t, u):
            return xp.array([1 + u[0] ** 2 * u[1] - 3.5 * u[0], 2.5 * u[0] - u[0] ** 2 * u[1]])

        def diffusion(t, u):
            return xp.array(
                [
                    [0.15, root(u[0] ** 2 * u[1]), -root(2.5 * u[0]), -root(u[0])],
                    [0, -root(u[0] ** 2 * u[1]), root(2.5 * u[0]), 0],
                ]
            )

        return drift, diffusion

    def vectorised(xp):
        def noise(t, u, dw):
            exchange = 0.15 * (xp.sqrt(abs(u[0] ** 2 * u[1])) * dw[1] - xp.sqrt(abs(2.5 * u[0])) * dw[2])
            return xp.array([0.15 * dw[0] + exchange - 0.15 * xp.sqrt(abs(u[0])) * dw[3], -exchange])

        return equation(xp)[0], noise

    def change(t, u, dw, dt, out):
        rate = u[0] ** 2 * u[1]
        exchange = 0.15 * (math.sqrt(abs(rate)) * dw[1] - math.sqrt(abs(2.5 * u[0])) * dw[2])
        out[0] = (1 + rate - 3.5 * u[0]) * dt + 0.15 * dw[0] + exchange - 0.15 * math.sqrt(abs(u[0])) * dw[3]
        out[1] = (2.5 * u[0] - rate) * dt - exchange

    return euler(Chain([3, 2], 0.01, steps=1000, paths=2000, noises=4), equation, change=change, vectorised=vectorised)


def oscillating_reactions() -> Contest:
    """The chemical Langevin equation of seven species and twelve reactions."""
    stoichiometry = np.array(
        [
            [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0],  # X
            [0, -1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0],  # Y
            [0, 0, -1, 0, 1, 0, 0, 0, 0, 0, 0, 0],  # Z
            [0, 0, 0, 0, 0, 0, 1, -1, 0, 0, 0, 0],  # R
            [0, 0, 0, 0, 0, 0, 0, 0, 1, -1, 0, 0],  # S
            [0, 0, 0, 0, 0, 0, 0, 0, 0, 1, -2, 0],  # SP
            [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, -1],  # SP2
        ],
        float,
    )

    def rates(u):
        return (
            0.01 * u[0],
            0.01 * u[1],
            0.01 * u[2],
            3 / (1 + (u[0] / 100) ** 4),
            3 / (1 + (u[1] / 100) ** 4),
            4.5 / (1 + (u[2] / 100) ** 4),
            2 * u[0] ** 6 / (u[0] ** 6 + 100.0**6),
            0.03 * u[1] ** 4 / (u[1] ** 4 + 100.0**4) * u[3],
            20 + 0 * u[0],
            0.005 * u[3] * u[4],
            0.005 * u[5] ** 2,
            0.05 * u[6],
        )

    def equation(xp):
        return (
            lambda t, u: stoichiometry @ xp.array(rates(u)),
            lambda t, u: stoichiometry * xp.sqrt(xp.abs(xp.array(rates(u)))),
        )

    def vectorised(xp):
        return equation(xp)[0], lambda t, u, dw: stoichiometry @ (xp.sqrt(abs(xp.array(rates(u)))) * dw)

    compiled_rates = njit(rates)

    def change(t, u, dw, dt, out):
        rate = compiled_rates(u)
        out[:] = 0
        for j in range(12):
            firings = rate[j] * dt + math.sqrt(abs(rate[j])) * dw[j]
            for i in range(7):
                out[i] += stoichiometry[i, j] * firings

    chain = Chain([200, 60, 120, 100, 50, 50, 50], 0.1, steps=1000, paths=1000, noises=12)
    return euler(chain, equation, change=change, vectorised=vectorised)


def heston() -> Contest:
    own_share = math.sqrt(1 - 0.49)  # of the variance's noise, whose correlation with the price's is −0.7

    def equation(xp):
        def diffusion(t, x):
            volatility = xp.sqrt(xp.maximum(x[1], 0))
            return xp.array([[volatility * x[0], 0], [-0.7 * 0.5 * volatility, own_share * 0.5 * volatility]])

        return lambda t, x: xp.array([0.03 * x[0], 2 * (0.04 - xp.maximum(x[1], 0))]), diffusion

    def vectorised(xp):
        def noise(t, x, dw):
            volatility = xp.sqrt(xp.maximum(x[1], 0))
            return xp.array([volatility * x[0] * dw[0], 0.5 * volatility * (own_share * dw[1] - 0.7 * dw[0])])

        return equation(xp)[0], noise

    def change(t, x, dw, dt, out):
        variance = max(x[1], 0.0)
        volatility = math.sqrt(variance)
        out[0] = 0.03 * x[0] * dt + volatility * x[0] * dw[0]
        out[1] = 2 * (0.04 - variance) * dt + 0.5 * volatility * (own_share * dw[1] - 0.7 * dw[0])

    chain = Chain([100, 0.04], 2**-8, steps=256, paths=20_000, noises=2)
    return euler(chain, equation, change=change, vectorised=vectorised)


def kuramoto(size: int) -> Contest:
    rng = np.random.default_rng(0)
    coupling, frequencies = (rng.random((size, size)) < 0.1) * 0.1, rng.normal(size=size)

    def equation(xp):
        def drift(t, x):
            return frequencies + xp.cos(x) * (coupling @ xp.sin(x)) - xp.sin(x) * (coupling @ xp.cos(x))

        return drift, lambda t, x: 0.3

    def vectorised(xp):
        def drift(t, x):
            sines, cosines = xp.sin(x), xp.cos(x)
            return frequencies[:, None] + cosines * (coupling @ sines) - sines * (coupling @ cosines)

        return drift, lambda t, x: 0.3

    chain = Chain(rng.uniform(0, 6, size), 0.01, steps=250, paths=100)
    return euler(chain, equation, vectorised=vectorised, constant_noise=0.3)


def lorenz96(size: int, paths: int, steps: int = 1000) -> Contest:
    def equation(xp):
        return lambda t, x: (xp.roll(x, -1, 0) - xp.roll(x, 2, 0)) * xp.roll(x, 1, 0) - x + 8, lambda t, x: 0.5

    def our_drift(t, x):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8

    def change(t, x, dw, dt, out):
        for i in range(size):
            out[i] = ((x[i + 1 - size] - x[i - 2]) * x[i - 1] - x[i] + 8) * dt + 0.5 * dw[i]

    chain = Chain(8 + np.sin(np.arange(size)), 1e-3, steps, paths)
    return euler(chain, equation, change=change, our_drift=our_drift, constant_noise=0.5)


def allen_cahn(side: int) -> Contest:
    def equation(xp):
        def drift(t, x):
            u = x.reshape(side, side, *x.shape[1:])
            neighbours = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            return (neighbours - 3 * u - u * u * u).reshape(x.shape)

        return drift, lambda t, x: 0.3

    def change(t, x, dw, dt, out):
        u = x.reshape(side, side)
        for i in range(side):
            for j in range(side):
                neighbours = u[i - 1, j] + u[i + 1 - side, j] + u[i, j - 1] + u[i, j + 1 - side]
                out[i * side + j] = (neighbours - 3 * u[i, j] - u[i, j] ** 3) * dt + 0.3 * dw[i * side + j]

    return euler(Chain(np.zeros(side * side), 0.01, steps=250, paths=32), equation, change=change, constant_noise=0.3)


def logistic_posterior(rows: int, size: int) -> Contest:
    """Langevin dynamics for a logistic regression with a Gaussian prior."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(rows, size))
    labels = (rng.random(rows) < 1 / (1 + np.exp(-inputs @ rng.normal(size=size)))) * 1.0

    def equation(xp):
        return lambda t, b: inputs.T @ (labels - 1 / (1 + xp.exp(-inputs @ b))) - b, lambda t, b: 2**0.5

    def vectorised(xp):
        return lambda t, b: inputs.T @ (labels[:, None] - 1 / (1 + xp.exp(-inputs @ b))) - b, lambda t, b: 2**0.5

    chain = Chain(np.zeros(size), 1e-3, steps=400, paths=100)
    return euler(chain, equation, vectorised=vectorised, constant_noise=2**0.5)


def underdamped() -> Contest:
    noise = np.array([[0.0], [2**0.5]])

    def equation(xp):
        return lambda t, x: xp.array([x[1], x[0] - x[0] ** 3 - x[1]]), lambda t, x: xp.asarray(noise)

    def vectorised(xp):
        return lambda t, x: xp.array([x[1], x[0] - x[0] * x[0] * x[0] - x[1]]), lambda t, x, dw: noise * dw

    def change(t, x, dw, dt, out):
        out[0] = x[1] * dt
        out[1] = (x[0] - x[0] ** 3 - x[1]) * dt + 2**0.5 * dw[0]

    chain = Chain([1, 0], 0.01, steps=1000, paths=4000, noises=1)
    return euler(chain, equation, change=change, vectorised=vectorised, constant_noise=noise)


def table_in_space() -> Contest:
    grid = np.linspace(-3, 3, 61)
    table = grid - grid**3

    def equation(xp):
        return lambda t, x: xp.interp(x, grid, table), lambda t, x: 0.5

    def change(t, x, dw, dt, out):
        place = min(max((x[0] + 3) * 10, 0.0), 59.999999)
        i = int(place)
        out[0] = (table[i] + (place - i) * (table[i + 1] - table[i])) * dt + 0.5 * dw[0]

    return euler(Chain(1, 0.01, steps=1000, paths=2000), equation, change=change, constant_noise=0.5)


def table_in_time() -> Contest:
    grid = np.linspace(0, 10, 101)
    table = np.sin(grid)

    def equation(xp):
        return lambda t, x: xp.interp(t, grid, table) - x, lambda t, x: 0.5

    def change(t, x, dw, dt, out):
        i = int(t * 10)
        out[0] = (table[i] + (t * 10 - i) * (table[i + 1] - table[i]) - x[0]) * dt + 0.5 * dw[0]

    return euler(Chain(1, 0.01, steps=1000, paths=2000), equation, change=change, constant_noise=0.5)


def spline_in_time() -> Contest:
    grid, chain = np.linspace(0, 10, 101), Chain(1, 0.01, steps=200, paths=1000)
    curve = CubicSpline(grid, np.sin(grid))

    def drift(t, x):
        return curve(t) - x

    def peers() -> dict[str, Peer]:
        values = jnp.asarray(curve(np.arange(chain.steps) * chain.dt))  # JAX cannot call SciPy, so it gets a table.
        return {
            "numpy": numpy_loop(chain, drift, lambda t, x: 0.5),
            "jax scan": jax_scan(chain, lambda t, x: values[jnp.rint(t / chain.dt).astype(int)] - x, lambda t, x: 0.5),
        }

    return Contest(simulation(ss.Diffusion(drift, 0.5), x0=1, dt=chain.dt, steps=chain.steps, paths=chain.paths), peers)


def network() -> tuple[torch.nn.Module, Equation, Equation]:
    """Return a small network, and the SDE that has it as a drift, for one point and for (d, paths)."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)
    net = torch.nn.Sequential(*layers).double().requires_grad_(False)
    w1, b1, w2, b2 = (parameter.numpy() for parameter in net.parameters())

    def equation(xp):
        return lambda t, x: w2 @ xp.tanh(w1 @ x + b1) + b2 - x, lambda t, x: 0.3

    def vectorised(xp):
        return lambda t, x: w2 @ xp.tanh(w1 @ x + b1[:, None]) + b2[:, None] - x, lambda t, x: 0.3

    return net, equation, vectorised


def network_in_numpy() -> Contest:
    _, equation, vectorised = network()
    return euler(Chain(np.zeros(4), 0.01, steps=500, paths=1000), equation, vectorised=vectorised, constant_noise=0.3)


def network_in_torch() -> Contest:
    net, equation, vectorised = network()

    def our_drift(t, x):
        return net(torch.as_tensor(x)).numpy() - x

    chain = Chain(np.zeros(4), 0.01, steps=200, paths=200)
    return euler(chain, equation, vectorised=vectorised, our_drift=our_drift, constant_noise=0.3)


def network_on_torch_backend() -> Contest:
    net, equation, vectorised = network()
    chain = Chain(np.zeros(4), 2**-7, steps=512, paths=1000)

    def drift(t, x):
        return net(x) - x

    def peers() -> dict[str, Peer]:
        return {
            "numpy": numpy_loop(chain, *vectorised(np)),
            "diffrax": diffrax_euler(chain, *equation(jnp)),
            "jax scan": jax_scan(chain, *vectorised(jnp)),
            "torchsde": torchsde_euler(chain, drift, lambda t, x: torch.full_like(x, 0.3)),
        }

    settings = {"x0": chain.start, "dt": chain.dt, "steps": chain.steps, "paths": chain.paths}
    return Contest(simulation(ss.Diffusion(drift, 0.3, dim=4), backend="torchsde", **settings), peers)


def mean_field(size: int, paths: int) -> Contest:
    def equation(xp):
        return lambda t, x: x - x * x * x - 2 * (x - x.mean(axis=0)), lambda t, x: 0.5

    def our_drift(t, x):
        return x - x * x * x - 2 * (x - x.mean())

    def change(t, x, dw, dt, out):
        mean = x.mean()
        for i in range(size):
            out[i] = (x[i] - x[i] ** 3 - 2 * (x[i] - mean)) * dt + 0.5 * dw[i]

    chain = Chain(np.full(size, 0.5), 0.01, steps=1000, paths=paths)
    return euler(chain, equation, change=change, our_drift=our_drift, constant_noise=0.5)


WORKLOADS = [
    Workload("p_linear", "geometric Brownian motion", elementwise, linear, 0.5, 2**-8, 256, 20_000),
    Workload("p_gpu_paper_gbm3", "three asset prices", elementwise, asset_prices, [0.1] * 3, 2**-8, 256, 8192),
    Workload("p_wave", "sines and cosines", elementwise, wave, 1, 2**-8, 256, 20_000),
    Workload("p_additive", "additive noise that fades", elementwise, additive, 1, 2**-8, 256, 20_000),
    Workload("p_stiffquad", "stiff quadratic", elementwise, stiff_quadratic, 0.5, 2**-10, 1024, 5000),
    Workload("p_nltest_power", "fractional powers", elementwise, powers, 1, 2**-8, 256, 10_000),
    Workload("p_cir", "Cox–Ingersoll–Ross", elementwise, cox_ingersoll_ross, 0.04, 2**-8, 256, 20_000),
    Workload("p_lorenz", "Lorenz", lorenz),
    Workload("p_lotka", "Lotka–Volterra", lotka_volterra),
    Workload("p_heat100", "heat equation, d = 100", heat, 100),
    Workload("p_brusselator", "Brusselator", brusselator),
    Workload("p_oscilreact", "twelve reactions", oscillating_reactions),
    Workload("p_heston", "Heston", heston),
    Workload("p_kuramoto200", "Kuramoto, d = 200", kuramoto, 200),
    Workload("p_lorenz96_40", "Lorenz 96, d = 40", lorenz96, 40, paths=200),
    Workload("p_lorenz96_128", "Lorenz 96, d = 128", lorenz96, 128, paths=64),
    Workload("p_lorenz96_129", "Lorenz 96, d = 129", lorenz96, 129, paths=64),
    Workload("p_lorenz96_400", "Lorenz 96, d = 400", lorenz96, 400, paths=64, steps=300),
    Workload("p_allen_cahn_32x32", "Allen–Cahn, 32 × 32", allen_cahn, 32),
    Workload("p_logistic_500x10", "logistic posterior", logistic_posterior, 500, 10),
    Workload("p_underdamped", "underdamped Langevin", underdamped),
    Workload("p_interp_x", "table in space", table_in_space),
    Workload("p_interp_t", "table in time", table_in_time),
    Workload("p_scipy_spline_t", "SciPy spline in time", spline_in_time),
    Workload("p_mlp_numpy", "network in NumPy", network_in_numpy),
    Workload("p_mlp_torch_default", "network in torch", network_in_torch),
    Workload("p_mlp_torch_backend", "network, torch back end", network_on_torch_backend),
    Workload("p_meanfield_100", "mean field, d = 100", mean_field, 100, paths=100),
    Workload("p_meanfield_2000", "mean field, d = 2,000", mean_field, 2000, paths=4),
]
