"""The repros of ZeRO's faults. `jobs` and `towers` have the models, which `nvme/` and `saves/` use too."""
