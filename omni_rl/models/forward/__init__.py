"""The packed forward pass, which the torch sampler and the learners share."""
