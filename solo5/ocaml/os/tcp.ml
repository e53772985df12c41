(* Pointers to Rust's objects, which the stubs tag as integers. *)
type server
type connection

external start : string -> int -> string -> server option * string = "nabla_tcp_start"
external receive : server -> bool = "nabla_tcp_receive" [@@noalloc]
external transmit : server -> int = "nabla_tcp_transmit" [@@noalloc]
external accept : server -> connection option = "nabla_tcp_accept"
external read_some : server -> connection -> Cstruct.t -> int = "nabla_tcp_read" [@@noalloc]
external write_some : server -> connection -> Cstruct.t -> int = "nabla_tcp_write" [@@noalloc]
external release : server -> connection -> abort:bool -> unit = "nabla_tcp_close" [@@noalloc]

(* What a read or a write returns in place of a count. *)
let would_wait = -1
let reset = -2

type waiter = { attempt : unit -> int; promise : int Lwt.t; resolver : int Lwt.u }

type t = {
  server : server;
  address : string;
  mutable waiters : waiter list;
  mutable handler : (flow -> unit Lwt.t) option;
}

and flow = { stack : t; mutable connection : connection option }

let address stack = stack.address
let listen stack handler = stack.handler <- Some handler
let outcome count = if count = reset then Error (Device.Error "the connection is gone") else Ok count

let transfer move flow buffer =
  let attempt () = match flow.connection with Some it -> move flow.stack.server it buffer | None -> reset in
  let count = if Cstruct.length buffer = 0 then 0 else attempt () in
  if count <> would_wait then Lwt.of_result (outcome count)
  else
    let promise, resolver = Lwt.task () in
    flow.stack.waiters <- { attempt; promise; resolver } :: flow.stack.waiters;
    promise

let read = transfer read_some
let write = transfer write_some

(* Returns whether any thread ran. smoltcp visits every socket in each turn, so visiting every waiter costs no more. *)
let wake_waiters stack =
  let waiters = List.rev stack.waiters in
  stack.waiters <- [];
  let visit any_ran waiter =
    if not (Lwt.is_sleeping waiter.promise) then any_ran
    else
      let count = waiter.attempt () in
      if count = would_wait then stack.waiters <- waiter :: stack.waiters
      else Lwt.wakeup_result waiter.resolver (outcome count);
      any_ran || count <> would_wait
  in
  List.fold_left visit false waiters

let serve stack handler connection =
  let flow = { stack; connection = Some connection } in
  let finish ~abort =
    flow.connection <- None;
    release stack.server connection ~abort
  in
  Lwt.on_any (Lwt.apply handler flow)
    (fun () -> finish ~abort:false)
    (fun error ->
      (match error with
      | Device.Error _ -> ()
      | _ -> Printf.eprintf "a connection's handler failed: %s\n%!" (Printexc.to_string error));
      finish ~abort:true)

let rec accept_all stack handler =
  match accept stack.server with
  | Some connection ->
      serve stack handler connection;
      accept_all stack handler
  | None -> ()

let driver device stack : Main.driver =
  let poll () =
    if not (receive stack.server) then Device.fail "the network device %s failed" device;
    Option.iter (accept_all stack) stack.handler;
    ignore (wake_waiters stack)
  in
  let flush () =
    let deadline = transmit stack.server in
    (* Transmitting is also when a connection times out. *)
    if wake_waiters stack then 0 else deadline
  in
  { poll; flush }

let connect device ~port options =
  if port < 1 || port > 65535 then Device.fail "%d is no port" port;
  match start device port (String.concat " " options) with
  | None, cause -> raise (Device.Error cause)
  | Some server, address ->
      let stack = { server; address; waiters = []; handler = None } in
      Main.add_driver (driver device stack);
      stack
