(** Connects the devices and applies the functors: the part that MirageOS would generate from a config.ml. *)

open Lwt.Syntax
module Site = Archive.Make (Nabla.Block)
module Web = Unikernel.Make (Nabla.Time) (Nabla.Tcp) (Site)

let main () =
  let tcp = Nabla.Tcp.connect "service" ~port:80 (List.tl (Array.to_list Sys.argv)) in
  let* site = Site.connect (Nabla.Block.connect "storage") in
  Web.start tcp site;
  Printf.printf "web: serving at http://%s/\n%!" (Nabla.Tcp.address tcp);
  let forever, _ = Lwt.wait () in
  forever

let () =
  try Nabla.Main.run (main ())
  with Nabla.Device.Error cause ->
    prerr_endline ("web: " ^ cause);
    exit 1
