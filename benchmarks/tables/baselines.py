"""Gradient boosting with its defaults. Point predictions learn from all the training rows, and
intervals from four fifths, with the rest to conformalise them."""

import numpy as np
from answers import LEVEL, Classes, Intervals, conformal_quantile
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor


def catboost(table, train, test):
    from catboost import CatBoostClassifier, CatBoostRegressor

    y, texts = train[table.target].to_numpy(), _texts(table, train)
    x, new = (
        rows.drop(columns=table.target).fillna(dict.fromkeys(texts, "missing"))
        for rows in (train, test)
    )
    quiet = {"cat_features": texts, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    if table.classifies:
        model = CatBoostClassifier(**quiet).fit(x, y)
        return {"CatBoost": Classes(model.classes_, model.predict_proba(new))}
    mean, cut = CatBoostRegressor(**quiet).fit(x, y).predict(new), _cut(y)
    model = CatBoostRegressor(loss_function="RMSEWithUncertainty", **quiet).fit(x[:cut], y[:cut])

    def with_trees(count):
        held, tested = (model.predict(rows, ntree_end=count) for rows in (x[cut:], new))
        reach = conformal_quantile(np.abs(y[cut:] - held[:, 0]) / np.sqrt(held[:, 1]))
        ends = [
            Intervals(p[:, 0], *(p[:, 0] + side * reach * np.sqrt(p[:, 1]) for side in (-1, 1)))
            for p in (held, tested)
        ]
        return ends[0].scores(y[cut:])["interval_score"], ends[1]._replace(mean=mean)

    # Its variances overfit. A careful user would keep the number of trees that scores best.
    stages = [with_trees(count) for count in range(50, model.tree_count_ + 1, 50)]
    return {"CatBoost": stages[-1][1], "CatBoost, stopped": min(stages, key=lambda s: s[0])[1]}


def scikit_learn(table, train, test):
    """Its intervals are conformalised quantile regression."""
    y, kinds = train[table.target].to_numpy(), dict.fromkeys(_texts(table, train), "category")
    x, new = (rows.drop(columns=table.target).astype(kinds) for rows in (train, test))
    if table.classifies:
        model = HistGradientBoostingClassifier(random_state=0).fit(x, y)
        return {"scikit-learn": Classes(model.classes_, model.predict_proba(new))}
    mean, cut = HistGradientBoostingRegressor(random_state=0).fit(x, y).predict(new), _cut(y)
    low, high = (
        HistGradientBoostingRegressor("quantile", quantile=q, random_state=0).fit(x[:cut], y[:cut])
        for q in ((1 - LEVEL) / 2, (1 + LEVEL) / 2)
    )
    beyond = np.maximum(low.predict(x[cut:]) - y[cut:], y[cut:] - high.predict(x[cut:]))
    more = conformal_quantile(beyond)
    return {"scikit-learn": Intervals(mean, low.predict(new) - more, high.predict(new) + more)}


def _texts(table, rows):
    return list(rows.drop(columns=table.target).select_dtypes(exclude="number"))


def _cut(y):
    return round(0.8 * len(y))
