"""Ten SDEs that no tuning has looked at, as a check that the others' leads carry over."""

import math

import numpy as np
import scipy.special

from .peers import Chain
from .sdes import euler
from .workload import Contest, Workload


def epidemic() -> Contest:
    def rates(xp, x):
        return xp.maximum(0.4 * x[0] * x[1] / 1e4, 0), xp.maximum(0.1 * x[1], 0)

    def equation(xp):
        def drift(t, x):
            infections, recoveries = rates(xp, x)
            return xp.array([-infections, infections - recoveries])

        def diffusion(t, x):
            a, b = map(xp.sqrt, rates(xp, x))
            return xp.array([[-a, 0], [a, -b]])

        return drift, diffusion

    def vectorised(xp):
        def noise(t, x, dw):
            a, b = map(xp.sqrt, rates(xp, x))
            return xp.array([-a * dw[0], a * dw[0] - b * dw[1]])

        return equation(xp)[0], noise

    def change(t, x, dw, dt, out):
        a, b = max(0.4 * x[0] * x[1] / 1e4, 0.0), max(0.1 * x[1], 0.0)
        infected = a * dt + math.sqrt(a) * dw[0]
        out[0], out[1] = -infected, infected - b * dt - math.sqrt(b) * dw[1]

    return euler(Chain([9950, 50], 0.05, 1000, 5000, noises=2), equation, change=change, vectorised=vectorised)


def hodgkin_huxley() -> Contest:
    def equation(xp):
        def drift(t, x):
            v, m, h, n = x
            current = 10 - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)
            dm = 0.1 * (v + 40) / (1 - xp.exp(-(v + 40) / 10)) * (1 - m) - 4 * xp.exp(-(v + 65) / 18) * m
            dh = 0.07 * xp.exp(-(v + 65) / 20) * (1 - h) - h / (1 + xp.exp(-(v + 35) / 10))
            dn = 0.01 * (v + 55) / (1 - xp.exp(-(v + 55) / 10)) * (1 - n) - 0.125 * xp.exp(-(v + 65) / 80) * n
            return xp.array([current, dm, dh, dn])

        return drift, lambda t, x: xp.array([2.0, 0, 0, 0])

    def vectorised(xp):
        return equation(xp)[0], lambda t, x: xp.array([2.0, 0, 0, 0])[:, None]

    def change(t, x, dw, dt, out):
        v, m, h, n = x[0], x[1], x[2], x[3]
        out[0] = (10 - 120 * m**3 * h * (v - 50) - 36 * n**4 * (v + 77) - 0.3 * (v + 54.4)) * dt + 2 * dw[0]
        out[1] = (0.1 * (v + 40) / (1 - math.exp(-(v + 40) / 10)) * (1 - m) - 4 * math.exp(-(v + 65) / 18) * m) * dt
        out[2] = (0.07 * math.exp(-(v + 65) / 20) * (1 - h) - h / (1 + math.exp(-(v + 35) / 10))) * dt
        opening = 0.01 * (v + 55) / (1 - math.exp(-(v + 55) / 10))
        out[3] = (opening * (1 - n) - 0.125 * math.exp(-(v + 65) / 80) * n) * dt

    return euler(Chain([-65, 0.05, 0.6, 0.32], 0.01, 2000, 500), equation, change=change, vectorised=vectorised)


def neuron_ring(cells: int) -> Contest:
    def equation(xp):
        def drift(t, x):
            v, w = x[:cells], x[cells:]
            coupling = 0.1 * (xp.roll(v, 1, 0) + xp.roll(v, -1, 0) - 2 * v)
            return xp.concatenate([v - v * v * v / 3 - w + coupling + 0.3 * xp.sin(t), 0.08 * (v + 0.7 - 0.8 * w)])

        return drift, lambda t, x: 0.1

    def change(t, x, dw, dt, out):
        forcing = 0.3 * math.sin(t)
        for i in range(cells):
            v, w = x[i], x[cells + i]
            coupling = 0.1 * (x[(i - 1) % cells] + x[(i + 1) % cells] - 2 * v)
            out[i] = (v - v**3 / 3 - w + coupling + forcing) * dt + 0.1 * dw[i]
            out[cells + i] = 0.08 * (v + 0.7 - 0.8 * w) * dt + 0.1 * dw[cells + i]

    return euler(Chain(np.zeros(2 * cells), 0.01, 1000, 150), equation, change=change, constant_noise=0.1)


def dyson(size: int) -> Contest:
    def equation(xp):
        def drift(t, x):
            gaps = x[:, None] - x[None, :]
            return (gaps / (gaps**2 + 1e-2)).sum(axis=1) / size - x

        return drift, lambda t, x: 0.2

    def change(t, x, dw, dt, out):
        for i in range(size):
            total = 0.0
            for j in range(size):
                gap = x[i] - x[j]
                total += gap / (gap * gap + 1e-2)
            out[i] = (total / size - x[i]) * dt + 0.2 * dw[i]

    return euler(Chain(np.linspace(-1, 1, size), 1e-3, 500, 200), equation, change=change, constant_noise=0.2)


def morse_cluster(atoms: int) -> Contest:
    def equation(xp):
        def drift(t, x):
            positions = x.reshape(atoms, 2, *x.shape[1:])
            gaps = positions[:, None] - positions[None, :]
            distances = xp.sqrt((gaps**2).sum(axis=2, keepdims=True) + 1e-12)
            decay = xp.exp(3 * (1 - distances))
            return (6 * decay * (decay - 1) * gaps / distances).sum(axis=1).reshape(x.shape)

        return drift, lambda t, x: 0.3

    def change(t, x, dw, dt, out):
        for i in range(2 * atoms):
            out[i] = 0.3 * dw[i]
        for i in range(0, 2 * atoms, 2):
            for j in range(0, i, 2):
                dx, dy = x[i] - x[j], x[i + 1] - x[j + 1]
                distance = math.sqrt(dx * dx + dy * dy + 1e-12)
                decay = math.exp(3 * (1 - distance))
                push = 6 * decay * (decay - 1) / distance * dt
                out[i] += push * dx
                out[i + 1] += push * dy
                out[j] -= push * dx
                out[j + 1] -= push * dy

    angles = 2 * np.pi * np.arange(atoms - 1) / (atoms - 1)
    start = np.append(np.column_stack([np.cos(angles), np.sin(angles)]), [0, 0])
    return euler(Chain(start, 1e-3, 1000, 300), equation, change=change, constant_noise=0.3)


def mueller_brown() -> Contest:
    depths, a, b = np.array([-200.0, -100, -170, 15]), np.array([-1, -1, -6.5, 0.7]), np.array([0, 0, 11, 0.6])
    c, x0, y0 = np.array([-10, -10, -6.5, 0.7]), np.array([1, 0, -0.5, -1]), np.array([0, 0.5, 1.5, 1])

    def equation(xp):
        def drift(t, x):
            dx, dy = x[0][..., None] - x0, x[1][..., None] - y0
            terms = depths * xp.exp(a * dx**2 + b * dx * dy + c * dy**2)
            return -xp.array([(terms * (2 * a * dx + b * dy)).sum(-1), (terms * (b * dx + 2 * c * dy)).sum(-1)])

        return drift, lambda t, x: 5.0

    def change(t, x, dw, dt, out):
        out[0], out[1] = 5 * dw[0], 5 * dw[1]
        for k in range(4):
            dx, dy = x[0] - x0[k], x[1] - y0[k]
            term = depths[k] * math.exp(a[k] * dx**2 + b[k] * dx * dy + c[k] * dy**2) * dt
            out[0] -= term * (2 * a[k] * dx + b[k] * dy)
            out[1] -= term * (b[k] * dx + 2 * c[k] * dy)

    return euler(Chain([-0.55, 1.44], 2e-5, 2000, 1000), equation, change=change, constant_noise=5.0)


def sabr() -> Contest:
    def equation(xp):
        def diffusion(t, x):
            return xp.array([[x[1] * xp.maximum(x[0], 0) ** 0.7, 0], [-0.24 * x[1], 0.32 * x[1]]])

        return lambda t, x: 0 * x, diffusion

    def vectorised(xp):
        def noise(t, x, dw):
            return xp.array([x[1] * xp.maximum(x[0], 0) ** 0.7 * dw[0], x[1] * (0.32 * dw[1] - 0.24 * dw[0])])

        return lambda t, x: 0.0, noise

    def change(t, x, dw, dt, out):
        out[0], out[1] = x[1] * max(x[0], 0.0) ** 0.7 * dw[0], x[1] * (0.32 * dw[1] - 0.24 * dw[0])

    return euler(Chain([1, 0.25], 1 / 250, 250, 20_000, noises=2), equation, change=change, vectorised=vectorised)


def ecosystem(species: int) -> Contest:
    competition = np.eye(species) + np.random.default_rng(0).uniform(0, 1 / species, (species, species))

    def equation(xp):
        return lambda t, x: x * (1 - competition @ x), lambda t, x: 0.2 * x

    def change(t, x, dw, dt, out):
        for i in range(species):
            growth = 1.0
            for j in range(species):
                growth -= competition[i, j] * x[j]
            out[i] = x[i] * (growth * dt + 0.2 * dw[i])

    return euler(Chain(np.full(species, 0.3), 0.01, 1000, 400), equation, change=change)


def burgers(size: int) -> Contest:
    def equation(xp):
        def drift(t, x):
            u = xp.pad(x, [(1, 1)] + [(0, 0)] * (x.ndim - 1))
            return 2 * xp.diff(u, 2, axis=0) - (u[2:] ** 2 - u[:-2] ** 2) / 4

        return drift, lambda t, x: 0.1

    def change(t, x, dw, dt, out):
        for i in range(size):
            left, right = x[i - 1] if i else 0.0, x[i + 1] if i < size - 1 else 0.0
            out[i] = (2 * (left + right - 2 * x[i]) - (right**2 - left**2) / 4) * dt + 0.1 * dw[i]

    chain = Chain(np.sin(np.linspace(0, 2 * np.pi, size)), 0.02, 1000, 40)
    return euler(chain, equation, change=change, constant_noise=0.1)


def mixture(components: int, size: int) -> Contest:
    centres = np.random.default_rng(0).normal(0, 1.5, (components, size))
    offsets = (centres**2).sum(axis=1) / 2

    def our_drift(x):
        return scipy.special.softmax(-((x - centres) ** 2).sum(axis=1) / 2) @ centres - x

    def equation(xp):
        def drift(t, x):
            logits = ((centres @ x).T - offsets).T
            weights = xp.exp(logits - logits.max(axis=0))
            return centres.T @ weights / weights.sum(axis=0) - x

        return drift, lambda t, x: math.sqrt(2)

    chain = Chain(np.zeros(size), 0.01, 500, 2000)
    return euler(chain, equation, our_drift=our_drift, constant_noise=math.sqrt(2))


WORKLOADS = [
    Workload("u_epidemic", "SIR epidemic", epidemic),
    Workload("u_hodgkin_huxley", "Hodgkin–Huxley", hodgkin_huxley),
    Workload("u_neuron_ring", "ring of 40 neurons", neuron_ring, 40),
    Workload("u_dyson", "Dyson's Brownian motion", dyson, 24),
    Workload("u_morse", "seven Morse atoms", morse_cluster, 7),
    Workload("u_mueller_brown", "Müller–Brown", mueller_brown),
    Workload("u_sabr", "SABR", sabr),
    Workload("u_ecosystem", "25 competing species", ecosystem, 25),
    Workload("u_burgers", "Burgers, d = 256", burgers, 256),
    Workload("u_mixture", "Gaussian mixture", mixture, 8, 5),
]
