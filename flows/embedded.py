"""The program of an embedded Prefect server, whose database lasts for one run.

Its tables are made straight from Prefect's models. Prefect itself would replay every migration, which takes seconds.
Nobody reads its history, so the services that would record it are not started.
"""

import asyncio
import sys

from tunelathe.environment import collect_garbage_rarely


async def _serve(port: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from sqlalchemy.schema import CreateIndex, CreateTable

    database = provide_database_interface()
    async with (await database.engine()).begin() as connection:
        for table in database.Base.metadata.tables.values():
            await connection.execute(CreateTable(table))
            for index in table.indexes:
                if index.unique:  # upserts need these, and so few rows need no others
                    await connection.execute(CreateIndex(index, if_not_exists=True))
    config = uvicorn.Config(create_app(ephemeral=True), "127.0.0.1", port, log_level="error", lifespan="off")
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    collect_garbage_rarely()
    asyncio.run(_serve(int(sys.argv[-1])))
