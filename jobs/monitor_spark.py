"""Monitor a Spark table, with labels from another. Copy this file and change the columns.

    export MLFLOW_TRACKING_URI=https://mlflow.example.com
    spark-submit --master yarn --archives environment.tar.gz#environment \\
        --conf spark.pyspark.driver.python=python --conf spark.pyspark.python=./environment/bin/python \\
        monitor_spark.py models:/churn@champion logs.visits logs.outcomes

environment.tar.gz is a Python environment with mlflow-conformal and the model's requirements, packed by
venv-pack or conda-pack. Leave it and both --conf out if the workers' image has them. Only the driver talks
to MLflow. A firing alert exits 0, since a cluster manager would run a failed job again.
"""

import argparse

from pyspark.sql import SparkSession

import mlflow_conformal as mc


def main() -> None:
    parser = argparse.ArgumentParser(description="Monitor a Spark table, with labels from another.")
    parser.add_argument("model_uri")
    parser.add_argument("rows", help="a table with id, time and the model's features")
    parser.add_argument("labels", help="a table with id and the model's target")
    arguments = parser.parse_args()
    spark = SparkSession.builder.appName("mlflow-conformal").getOrCreate()
    try:
        result = mc.monitor(
            arguments.model_uri,
            spark.table(arguments.rows),
            labels=spark.table(arguments.labels),
            id="id",
            time="time",
            window="1d",
            label_delay="7d",
            since="open",
        )
    except mc.InputError as error:
        parser.error(str(error))
    print(result.message, result.url)


if __name__ == "__main__":
    main()
