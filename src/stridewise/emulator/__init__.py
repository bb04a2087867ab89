"""Running PTX with no GPU. Instructions mean what NVIDIA's PTX manual says, not our emitters."""
