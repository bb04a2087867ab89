"""From IR to something that runs: StableHLO for another compiler, or machine code."""
