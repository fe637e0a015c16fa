from . import algorithms as algorithms
from . import problems as problems
from . import testing as testing
from .acquisition.bayesian import UCB as UCB
from .acquisition.bayesian import BayesUCB as BayesUCB
from .acquisition.bayesian import Greedy as Greedy
from .acquisition.bayesian import Thompson as Thompson
from .acquisition.confidence import KLUCB as KLUCB
from .acquisition.confidence import UCB1 as UCB1
from .experiments.results import Results as Results
from .experiments.simulate import simulate as simulate
from .feedback import Cascade as Cascade
from .feedback import SemiBandit as SemiBandit
from .graph import Graph as Graph
from .oracles.base import Oracle as Oracle
from .oracles.paths import LongestPath as LongestPath
from .oracles.paths import ShortestPath as ShortestPath
from .oracles.top_k import TopK as TopK
from .policy import Policy as Policy
from .posteriors.base import Posterior as Posterior
from .posteriors.beta_bernoulli import BetaBernoulli as BetaBernoulli
from .posteriors.gaussian_process import GaussianProcess as GaussianProcess
from .posteriors.linear import BayesianLinear as BayesianLinear
from .posteriors.normal_gamma import NormalGamma as NormalGamma
from .readers.graphs import read_graph as read_graph
from .readers.ratings import read_ratings as read_ratings

__version__: str
