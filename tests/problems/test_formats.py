"""Write with each format's own library, then read."""

import dataclasses
import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import sde_sim as ss

pytestmark = pytest.mark.filterwarnings("ignore::sde_sim.CurvatureWarning")
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
sizes, seeds = st.integers(2, 7), st.integers(0, 2**32)


def write_text(delimiter):
    def write(path, arrays):
        header = delimiter.join(arrays) if len(arrays) > 1 else ""
        np.savetxt(path, np.column_stack(list(arrays.values())), delimiter=delimiter, header=header, comments="")

    return write


WRITERS = {
    ".npy": lambda path, arrays: np.save(path, np.column_stack(list(arrays.values()))),
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".csv": write_text(","),
    ".tsv": write_text("\t"),
    ".txt": write_text(" "),
    ".json": lambda path, arrays: path.write_text(json.dumps({k: v.tolist() for k, v in arrays.items()})),
    ".mtx": lambda path, arrays: scipy.io.mmwrite(path, np.column_stack(list(arrays.values())), precision=17),
    ".mat": lambda path, arrays: scipy.io.savemat(path, {"results": arrays}),
}


@pytest.mark.parametrize("suffix", WRITERS)
@reusing_the_folder
@given(size=sizes, seed=seeds)
def test_write_then_read(tmp_path, suffix, size, seed):
    rng, path = np.random.default_rng(seed), tmp_path / f"file{suffix}"
    values, weights = rng.normal(size=size) * 10.0 ** rng.integers(-3, 4, size), rng.dirichlet(np.ones(size))
    matrix = (root := rng.normal(size=(size, size))) @ root.T
    WRITERS[suffix](path, {"hessian": matrix})
    np.testing.assert_array_equal(ss.load_quadratic(path).hessian, matrix)
    WRITERS[suffix](path, {"eigenvalues": values})
    np.testing.assert_array_equal(ss.load_quadratic(path).curvatures, np.abs(values))
    WRITERS[suffix](path, {"nodes": values, "weights": weights})
    problem = ss.load_quadratic(path, dim=1000)
    np.testing.assert_allclose([problem.curvatures, problem.multiplicities], [np.abs(values), 1000 * weights])


def test_layouts_of_research_code(tmp_path):
    nodes, weights = np.array([[1.0, 2, 3], [1.5, 2.5, 3.5]]), np.array([[0.5, 0.3, 0.2], [0.6, 0.3, 0.1]])
    np.savez(tmp_path / "probes.npz", eigenvalues=nodes + 0j, weights=weights + 0j)
    np.savez(tmp_path / "columns.npz", eigenvalues=nodes.T, weights=weights.T)
    for name in ("probes.npz", "columns.npz"):
        np.testing.assert_allclose(ss.load_quadratic(tmp_path / name, dim=20).multiplicities, [5, 3, 2, 6, 3, 1])
    np.savez(tmp_path / "pairs.npz", ritz=np.column_stack([nodes[0], np.zeros(3)]).astype("f4"), mass=weights[0])
    record = {"step": 6, "lambda": 0.1, "largest": [9, 8, 7], "nodes": [1, 2, 3], "density": [0.5, 0.3, 0.2]}
    (tmp_path / "keys.json").write_text(json.dumps(record))
    (tmp_path / "rows.json").write_text(json.dumps([{"node": n, "weight": w} for n, w in [(1, 5), (2, 3), (3, 2)]]))
    for name in ("pairs.npz", "keys.json", "rows.json"):
        problem = ss.load_quadratic(tmp_path / name, dim=10)
        np.testing.assert_allclose([problem.curvatures, problem.multiplicities], [[1, 2, 3], [5, 3, 2]])


def test_a_sparse_matrix_inside_a_matlab_struct(tmp_path):
    scipy.io.savemat(
        tmp_path / "p.mat", {"Problem": {"title": "beam", "id": 3, "A": scipy.sparse.csc_array([[2.0, 1], [1, 2]])}}
    )
    assert ss.load_quadratic(tmp_path / "p.mat").curvatures == pytest.approx([1, 3])
    scipy.io.savemat(tmp_path / "huge.mat", {"A": scipy.sparse.coo_array(([1.0], ([0], [1])), shape=(10**6, 10**6))})
    with pytest.raises(ss.InputError, match="memory limit of 8 GB"):
        ss.load_quadratic(tmp_path / "huge.mat")


@pytest.mark.parametrize("suffix", [".mat", ".json"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.2, 0.5, 0.9])
def test_truncated_files(tmp_path, suffix, kept):
    WRITERS[suffix](path := tmp_path / f"h{suffix}", {"hessian": np.eye(10) + 0.5})
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ss.InputError, match=path.name):
        ss.load_quadratic(path)


def random_problem(rng, size, kind):
    values, point, root = rng.normal(size=size), rng.normal(size=size), rng.normal(size=(size, size))
    options = [{}, {"minimum": point}, {"center": point}, {"center_norm": 3.0}][rng.integers(4)]
    options |= [{}, {"floor": 0.3}, {"negative": "clip"}][rng.integers(3)]
    return [
        lambda: ss.Quadratic.from_matrix(root + root.T, noise=root @ root.T, **options),
        lambda: ss.Quadratic.from_diagonal(values, noise=point**2, **options),
        lambda: ss.Quadratic.from_spectrum(values, multiplicities=rng.integers(1, 9, size), **options),
        lambda: ss.Quadratic.from_spectrum(root, weights=root**2, dim=10**9, center_norm=2.0),
        lambda: ss.Quadratic.from_least_squares(root[:, :2], point),
    ][kind]()


@pytest.mark.parametrize("kind", range(5))
@reusing_the_folder
@given(size=sizes, seed=seeds)
def test_a_saved_quadratic_loads_back_whole(tmp_path, kind, size, seed):
    problem = random_problem(np.random.default_rng(seed), size, kind)
    problem.save(tmp_path / "saved.npz")
    np.testing.assert_equal(dataclasses.asdict(ss.load_quadratic(tmp_path / "saved.npz")), dataclasses.asdict(problem))


def test_version_1_opens_and_a_later_one_is_refused(tmp_path):
    arrays = {"kind": "diagonal", "given": [-1.0, 4.0], "negative": "clip", "floor": 0.5, "center": [1.0, 2.0]}
    np.savez(tmp_path / "old.npz", sde_sim_format="quadratic 1", **arrays)
    assert ss.load_quadratic(tmp_path / "old.npz").curvatures.tolist() == [0.5, 4]
    assert ss.load_quadratic(tmp_path / "old.npz", negative="abs").curvatures.tolist() == [1, 4]
    np.savez(tmp_path / "new.npz", sde_sim_format="quadratic 2", **arrays)
    with pytest.raises(ValueError, match="version 2"):
        ss.load_quadratic(tmp_path / "new.npz")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "dia", "bsr"])
def test_scipys_sparse_archives(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "h.npz", scipy.sparse.coo_array([[4.0, 1], [1, 2]]).asformat(layout))
    assert ss.load_quadratic(tmp_path / "h.npz").hessian.tolist() == [[4, 1], [1, 2]]


def test_an_unused_array_that_fits_the_hessian_is_named(tmp_path):
    np.savez(tmp_path / "h.npz", hessian=np.eye(3), x_star=np.ones(3), noise_cov=np.eye(3), losses=np.ones(50))
    with pytest.warns(ss.CurvatureWarning, match="^'x_star', 'noise_cov' beside 'hessian'.*'minimum'"):
        ss.load_quadratic(tmp_path / "h.npz")
