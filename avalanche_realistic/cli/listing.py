"""Show the methods, recipes, sweeps and sources, or one method's options."""

from argparse import ArgumentParser

from avalanche_realistic.cli.printing import show
from avalanche_realistic.experiments import recipes

# Spelled out, because the modules that define these take seconds to import.
_SOURCES = (
    "cifar10 cifar100 mnist fashion_mnist svhn notmnist tiny_imagenet imagenet_r cub200 digits "
    "imagenet_r_pilot imagenet_a objectnet omnibenchmark vtab cub cars pacs domainnet core50"
)
_NETS = "mlp alexnet5 cifar_resnet32 cifar_resnet32_signed cifar_resnet18 cifar_resnet18_slim"


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the method."""
    parser.add_argument("method", nargs="?", help="A method, an add-on, or package.module:Class.")


def main(method: str | None = None) -> None:
    """Print the tables."""
    if method is not None:
        from avalanche_realistic.experiments.assemble import describe_options

        show(("Option", "Default", ""), describe_options(method))
        return
    show(("Method", ""), ((name, method.summary) for name, method in recipes.methods().items()))
    published = {
        name: recipes.read_named("recipes", name)["published"]
        for name in recipes.shipped("recipes")
    }
    rows = ((n, recipes.published_score(p), p["source"]) for n, p in published.items())
    show(("Recipe", "Published %", "Source"), rows)
    print("Add-ons, for --with: rehearsal alignment")
    print(f"Sweeps: {' '.join(recipes.shipped('sweeps'))}")
    print(f"Sources: {_SOURCES}\nBackbones: any timm model, or {_NETS}")
