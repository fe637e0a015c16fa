"""Rules that turn a posterior into one score per arm."""

from bayesband.acquisition import schedules as schedules
