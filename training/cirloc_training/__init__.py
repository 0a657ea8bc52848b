"""From surveys and simulations to trained, evaluated models."""
