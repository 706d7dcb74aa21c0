# Your own subclass of fedad.Aggregator. Any other agg.KEY=VALUE is passed to it.
name: custom
_target_: ???
