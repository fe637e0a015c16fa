"""The bases of posteriors, acquisitions, oracles, feedback, learners and problems."""
