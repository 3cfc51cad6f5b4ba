"""From token shards to batches, as a pure function of the data, the phases, the seed and the step."""
