"""NumPyro's side of sampling.py: python sampling_numpyro.py ARRAYS.npz DRAWS CHAINS."""

import sys
import time
from functools import partial

import jax
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import NUTS

_WARM_UP = _DRAWS = 1000


def model(arrays: dict[str, np.ndarray], centred: bool) -> None:
    """A logistic model with random intercepts, standardised predictors and priors like ours."""
    x = arrays["x"]
    eta = numpyro.sample("intercept", distributions.Normal(0, 5))
    eta += x @ numpyro.sample("beta", distributions.Normal(0, 2.5).expand([x.shape[1]]))
    for f, codes in enumerate(arrays["codes"]):
        half_t = distributions.FoldedDistribution(distributions.StudentT(3, 0, 2.5))
        sd = numpyro.sample(f"sd{f}", half_t)
        normal = distributions.Normal(0, sd if centred else 1).expand([int(codes.max()) + 1])
        eta += (numpyro.sample(f"u{f}", normal) * (1 if centred else sd))[codes]
    # Without its constant, this is faster than NumPyro's own binomial.
    numpyro.factor("y", (arrays["y"] * eta - arrays["trials"] * jax.nn.softplus(eta)).sum())


def chain(arrays: dict[str, np.ndarray], centred: bool, key: jax.Array) -> jax.Array:
    """The warm-up and the draws of the parameters, as one function that can be compiled."""
    kernel = NUTS(partial(model, arrays, centred))

    def step(state: object, _: None) -> tuple[object, jax.Array]:
        state = kernel.sample(state, (), {})
        return state, jax.numpy.hstack([z for name, z in state.z.items() if name[0] != "u"])

    start = kernel.init(key, _WARM_UP, None, (), {})
    return jax.lax.scan(step, start, length=_WARM_UP + _DRAWS)[1][_WARM_UP:]


def main() -> None:
    """For each form of the model, save the draws and print the seconds, without compiling."""
    arrays, keys = dict(np.load(sys.argv[1])), jax.random.split(jax.random.key(1), int(sys.argv[3]))
    for name in ("centred", "noncentred"):
        run = jax.jit(partial(chain, arrays, name == "centred")).lower(keys[0]).compile()
        start = time.perf_counter()
        draws = [np.asarray(run(key)) for key in keys]
        print(name, time.perf_counter() - start)
        np.savetxt(sys.argv[2] + name, np.vstack(draws), delimiter=",", header="draws")


if __name__ == "__main__":
    main()
