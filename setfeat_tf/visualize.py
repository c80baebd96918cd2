"""Plots t-SNE, saliency, attention and matched mapper pairs, and prints how much the mappers differ.

python -m setfeat_tf.visualize --model=runs/glyphs --dataset=glyphs --out_dir=runs/glyphs/pictures
"""

from setfeat_tf.cli import runner
from setfeat_tf.config.analysis import VisualizeConfig
from setfeat_tf.runtime import tensorflow_import


def main(config: VisualizeConfig) -> None:
    tensorflow_import.import_tensorflow()
    from setfeat_tf.analysis.visualization import run_visualization

    result = run_visualization(config)
    print(*result.plot_paths, sep="\n")
    print(f"Off-diagonal matches: {result.off_diagonal_fraction:.1%}")
    for output_name, correlation in result.attention_correlation.items():
        print(f"Attention correlation between the mappers of {output_name}: {correlation:.3f}")


if __name__ == "__main__":
    runner.run_command(VisualizeConfig, main, __doc__)
