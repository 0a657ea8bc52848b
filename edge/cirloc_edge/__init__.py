"""The agent beside each antenna: CIR windows in, latents and t_CIR out."""
