import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy.interpolate import BSpline

from jaxsplines.nn import KANLayer, LearnableSpline
from tests.support import assert_close, central_difference, clamped, no_compilation

KEY = jax.random.key(0)
DOMAINS = np.array([[-1.0, 1.0], [10.0, 14.0]])
# Both ends, a knot's place, and points beyond the domain.
UNIT = np.r_[0, 1, 0.5, -0.4, 1.3, np.random.default_rng(0).random(27)]
POINTS = DOMAINS[:, 0] + np.c_[UNIT, UNIT[::-1]] * np.diff(DOMAINS).T
INNER = POINTS[3:-5]
LEARNED = {"key": KEY, "domain": DOMAINS, "learn_knots": True}
LAYERS = {
    "kan": lambda: KANLayer(2, 3, 5, **LEARNED),
    "fine kan": lambda: KANLayer(2, 3, 24, 2, **LEARNED),
    "curve": lambda: LearnableSpline(5, features=2, **LEARNED),
    "monotone": lambda: LearnableSpline(5, features=2, constraint="decreasing", **LEARNED),
}
# A curve without a constraint is the library's own evaluation, which has its tests.
every_kernel = pytest.mark.parametrize("kind", ["kan", "fine kan", "monotone"])


def shaken(tree, scale=0.5, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: (a + rng.normal(0, scale, a.shape)).astype(a.dtype), tree)


def made(kind):
    return shaken(jax.tree.map(np.asarray, LAYERS[kind]()))


def scipy_kan(layer, x, domains=DOMAINS):
    degree, total = layer.grid.degree, 0
    for i, (lower, upper) in enumerate(domains):
        knot_vector = clamped(layer.knots[i], (lower, upper), degree)
        splines = BSpline(knot_vector, np.asarray(layer.coefficients[i], float), degree)
        line = np.outer(2 * (x[:, i] - lower) / (upper - lower) - 1, layer.weights[i])
        total += splines(np.clip(x[:, i], lower, upper)) + line
    return total


@jax.jit
def loss(layer, x):
    return jnp.sin(jnp.nan_to_num(layer(x))).sum()


gradient = jax.jit(jax.grad(loss, (0, 1)))


def train(model, x, y, apply=lambda model, x: model(x), steps=300, rate=0.05):
    optimizer = optax.adamw(optax.cosine_decay_schedule(rate, steps))

    def step(carry, _):
        model, state = carry
        error, grads = jax.value_and_grad(lambda m: jnp.mean((apply(m, x) - y) ** 2))(model)
        updates, state = optimizer.update(grads, state, model)
        return (optax.apply_updates(model, updates), state), error

    (model, _), errors = jax.lax.scan(step, (model, optimizer.init(model)), length=steps)
    return model, errors[-1] / y.var()


@pytest.mark.parametrize("kind", ["kan", "fine kan"])
def test_a_kan_layer_sums_scipys_splines(kind, dtype, tol):
    layer = made(kind)
    assert layer(POINTS).dtype == dtype
    assert_close(layer(POINTS), scipy_kan(layer, POINTS), tol)
    inside = POINTS[5:-5]
    assert_close(layer.spline(inside.T[:, None]).sum(axis=0).T, scipy_kan(layer, inside), tol)


def test_fixed_knots_may_repeat_and_are_no_parameters():
    knots = [[0.0, 0.0, 0.5], [11.0, 12.0, 13.5]]
    layer = shaken(KANLayer(2, 3, knots, 1, key=KEY, domain=DOMAINS))
    assert len(jax.tree.leaves(layer)) == 2
    assert_close(layer.knots, knots, 1e-15)
    for same in (layer, layer.refine(3)):
        assert_close(same(POINTS.reshape(4, 8, 2)).reshape(32, 3), scipy_kan(layer, POINTS), 1e-5)
    assert layer(POINTS[0]).shape == (3,)


@pytest.mark.parametrize("kind", ["curve", "monotone"])
def test_a_learnable_spline_is_scipys_with_linear_tails(kind, dtype, tol):
    layer = made(kind)
    values, slopes, spline = layer(POINTS), layer(POINTS, 1), layer.spline
    assert values.dtype == dtype and spline.extrapolate == "linear"
    for i, domain in enumerate(DOMAINS):
        curve = BSpline(clamped(layer.knots[i], domain), np.asarray(spline.coefficients)[i], 3)
        nearest = np.clip(POINTS[:, i], *domain)
        tangent = curve(nearest) + curve(nearest, 1) * (POINTS[:, i] - nearest)
        assert_close(values[:, i], tangent, tol)
        assert_close(slopes[:, i], curve(nearest, 1), tol, tol)


def test_the_start_is_a_line_or_init_and_random_only_with_a_key():
    x = np.linspace(-2, 2, 12).reshape(3, 4)
    assert_close(LearnableSpline()(x), x, 1e-5)
    assert 0 < np.abs(LearnableSpline(key=KEY)(x) - x)[1].max() < 0.1
    start = LearnableSpline(domain=(-2, 2), constraint="increasing", init=jax.nn.relu)
    assert_close(start(x), np.maximum(x, 0), 0.1)
    assert start(0.5).shape == ()


def test_timestamps_keep_their_digits():
    seconds = 1_800_000_000 + np.arange(0, 120, 10)
    domain = (seconds[0], seconds[-1])
    layer = shaken(LearnableSpline(domain=domain))
    expected = shaken(LearnableSpline())(np.linspace(-1, 1, 12))
    for actual in (layer(seconds), jax.jit(lambda x: layer(x))(seconds), layer.spline(seconds)):
        assert_close(actual, expected, 1e-5)
    assert_close(layer.knots, np.linspace(*domain, 10)[1:-1], 1e-5)


@pytest.mark.parametrize("kind", ["kan", "curve", "monotone"])
def test_refinement_keeps_the_function_and_the_knots(kind, dtype, tol):
    layer = made(kind)
    finer = layer.refine(3)
    assert_close(finer.knots[:, 2::3], layer.knots, tol)
    assert_close(finer(POINTS), layer(POINTS), tol, tol)


def test_the_inverse_undoes_the_curve_on_the_whole_line(dtype, tol):
    layer = made("monotone")
    y = np.array(layer(POINTS))
    y[7, 0] = np.nan
    assert_close(layer.inverse(y), np.where(np.isnan(y), np.nan, POINTS), tol)
    bounded = LearnableSpline(3, 1, constraint="increasing", extrapolate="constant")
    assert_close(bounded.inverse([-1.5, -0.99, 0.3, 1.5]), [np.nan, -0.99, 0.3, np.nan], tol)


def test_the_inverse_has_the_derivatives_of_the_identity_when_composed(x64):
    def round_trip(step):
        layer = jax.tree.map(lambda a, d: a + step * d, start, shaken(start, seed=1))
        return layer.inverse(layer(INNER + step))

    def slope(step):
        return jax.jvp(round_trip, (step,), (1.0,))[1]

    start = made("monotone")
    first, second = jax.jit(lambda step: jax.jvp(slope, (step,), (1.0,)))(0.0)
    assert_close(first, 1, 1e-9)
    assert_close(second, 0, 1e-8)


@every_kernel
def test_gradients_match_finite_differences(kind, dtype):
    arguments = made(kind), INNER
    direction = shaken(jax.tree.map(np.zeros_like, arguments), seed=1)
    slopes = jax.tree.map(np.vdot, gradient(*arguments), direction)

    def along(step):
        return loss(*jax.tree.map(lambda a, d: a + step * d.astype(float), arguments, direction))

    with jax.enable_x64(True):
        expected = central_difference(along, 0.0, 1.0, 1e-7)
    assert_close(sum(jax.tree.leaves(slopes)), expected, rtol=1e-4 if dtype == "f" else 1e-6)


@every_kernel
def test_no_update_breaks_the_order_of_knots_or_a_gradient(kind):
    for scale in (5, 30, 1000):
        layer = shaken(made(kind), scale)
        breaks = np.c_[DOMAINS[:, 0], layer.knots, DOMAINS[:, 1]]
        assert (np.diff(breaks) >= 0).all()
        assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradient(layer, INNER)))
        if kind == "monotone":
            values = layer(np.sort(POINTS, axis=0))
            assert (np.diff(values, axis=0) < 1e-6 * np.abs(values).max()).all()
            assert (layer(POINTS, 1) < 0).all()
            assert_close(layer(layer.inverse(values)), values, 1e-5 * np.abs(values).max())


@every_kernel
def test_nan_stays_in_its_row_and_out_of_the_gradient(kind):
    layer, x = made(kind), POINTS.copy()
    x[9, 0] = np.nan
    expected = layer(POINTS)
    with no_compilation():
        values = shaken(layer, 0.0)(x)
    assert np.isnan(values[9, 0])
    assert_close(
        np.delete(np.asarray(values), 9, axis=0), np.delete(np.asarray(expected), 9, axis=0)
    )
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradient(layer, x[3:-5])))


@pytest.mark.parametrize("kind", ["fine kan", "monotone"])
def test_an_ensemble_is_made_and_called_under_vmap(kind):
    make = {
        "fine kan": lambda key: KANLayer(2, 3, 24, 2, **LEARNED | {"key": key}),
        "monotone": lambda key: LearnableSpline(constraint="increasing", key=key, init=np.exp),
    }[kind]
    keys = jax.random.split(KEY, 2)
    stacked = jax.jit(jax.vmap(lambda key: jax.vmap(make(key))(POINTS)))(keys)
    assert_close(stacked[1], make(keys[1])(POINTS), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("kind", "manual"), [("kan", False), ("kan", True), ("fine kan", True), ("monotone", False)]
)
def test_a_sharded_batch_stays_sharded(kind, manual):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    layer, x = made(kind), jax.device_put(INNER, NamedSharding(mesh, P("rows")))
    total = loss
    if manual:
        total = jax.shard_map(
            lambda *shards: jax.lax.psum(loss(*shards), "rows"),
            mesh=mesh,
            in_specs=(P(), P("rows")),
            out_specs=P(),
        )
    program = jax.jit(jax.grad(total, (0, 1))).lower(layer, x).compile()
    assert "all-gather" not in program.as_text()
    actual = program(layer, x)
    assert actual[1].sharding.spec[0] == "rows"
    jax.tree.map(
        lambda a, b: assert_close(a, b, 1e-4, 1e-4), actual, gradient(layer, np.asarray(x))
    )


def test_optax_moves_a_knot_to_a_kink():
    x = np.linspace(0, 10, 100)
    layer = LearnableSpline(1, 1, key=KEY, domain=(0, 10), learn_knots=True)
    layer, error = train(layer, x, np.abs(x - 7) / 5, steps=2000)
    assert_close(layer.knots, [7], 0.01)
    assert error < 1e-5


@pytest.fixture
def additive(rng):
    x = rng.uniform(-1, 1, (200, 2))
    return x, np.sin(3 * x[:, :1]) + x[:, 1:] ** 2


def test_layers_train_inside_an_equinox_module(additive):
    class Model(eqx.Module):
        kan: KANLayer
        curve: LearnableSpline

        def __call__(self, x):
            return self.kan(x[:, :1]) + self.curve(x[:, 1:])

    model = Model(KANLayer(1, 1, key=KEY), LearnableSpline(degree=2))
    assert not jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array, inverse=True))
    trained, error = train(model, *additive)
    assert error < 1e-3
    assert_close(trained.kan.knots, model.kan.knots)


def test_layers_train_as_flax_parameters(additive):
    class Model(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            kan = self.param("kan", lambda key: KANLayer(1, 1, key=key))
            curve = self.param("curve", lambda key: LearnableSpline(degree=2, key=key))
            return kan(x[:, :1]) + curve(x[:, 1:])

    variables = jax.jit(Model().init)(KEY, additive[0])
    assert train(variables, *additive, Model().apply)[1] < 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KANLayer(0, 1, key=KEY), "inputs must be at least 1"),
        (lambda: KANLayer(3, 1, key=KEY, domain=DOMAINS), "one row for each feature"),
        (lambda: KANLayer(2, 1, [0.5], key=KEY, domain=DOMAINS), "within its domain"),
        (lambda: KANLayer(2, 1, key=KEY)(np.ones((2, 5))), "2 features on the last axis"),
        (lambda: KANLayer(2, 1, key=KEY).refine(0), "factor must be at least 1"),
        (lambda: LearnableSpline(degree=0), "degree must be from 1"),
        (lambda: LearnableSpline(domain=(1, 0)), "lower < upper"),
        (lambda: LearnableSpline(domain=None), "must be numbers"),
        (lambda: LearnableSpline(constraint="convex"), "constraint must be one of"),
        (lambda: LearnableSpline(constraint="increasing", init=np.cos), "must be increasing"),
        (lambda: LearnableSpline(init=lambda x: x * np.nan), "init must be finite"),
        (lambda: LearnableSpline(init=np.sum), "init must keep the shape"),
        (lambda: LearnableSpline().inverse(0.0), "Only a monotone spline"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
