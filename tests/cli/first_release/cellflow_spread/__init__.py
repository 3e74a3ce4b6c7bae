from cellflow.hooks import Offer, hookimpl


@hookimpl
def cellflow_stages():
    return [Offer("extractor", "spread", "cellflow_spread.stage:Spread")]
