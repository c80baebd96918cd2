"""The paper's ablation studies and plots."""
