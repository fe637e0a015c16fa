"""Small products, which routines do in place of torch, beside NumPy's."""

import numpy as np
import pytest

import bayesband as bb


@pytest.mark.parametrize(("num_arms", "size"), [(3, 1), (257, 6), (600, 7), (2100, 8)])
def test_means_and_variances_under_each_kind_of_features(num_arms, size, rng):
    features, others = rng.normal(size=(2, num_arms, size))
    policy = bb.Policy(bb.BayesianLinear(features, 1.0, 1.0), bb.Greedy(), bb.TopK(3))
    posterior, context = policy.posterior, rng.normal(size=size)
    for arms in ([0, -1, 2], [1, 2, 0]):
        variance = posterior.variance  # so that the update lowers it
        policy.tell(arms[:size], rng.normal(size=3)[:size])
        mean, covariance = (it.numpy() for it in posterior.coefficients)
        np.testing.assert_allclose(posterior.mean, features @ mean, atol=1e-12)
        np.testing.assert_allclose(posterior.variance, ((features @ covariance) * features).sum(1))
        assert (posterior.variance <= variance + 1e-12).all()
    for given, table in (
        ({"features": others}, others),
        ({"features": np.asfortranarray(others, np.float32)}, others.astype(np.float32)),
        ({"context": context}, features * context),
        ({"features": others, "context": context}, others * context),
    ):
        assert policy.ask(**given).tolist() == np.argsort(-table @ mean)[:3].tolist()
    others[-1, -1] = np.nan
    with pytest.raises(ValueError, match="features must be finite"):
        policy.ask(features=others)
